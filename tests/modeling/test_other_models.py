"""Small random models of kinds that no recipe knows, beside transformers' own `pipeline`."""

import json
from contextlib import chdir

import pyarrow.parquet as pq
import pytest
import soundfile
import torch
import transformers as hf
from tokenizers import Tokenizer, models
from typer.testing import CliRunner

import speechmill
from speechmill.base.errors import UserError
from speechmill.cli.main import app
from tests.models.small_parakeet import sounds
from tests.models.test_own_code import name_own_code

(CLIP,) = sounds(0.6)
TOKENS = {token: n for n, token in enumerate(["<pad>", "<s>", "</s>", "<unk>", *"|abcdefgh"])}
SMALL = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": len(TOKENS)}


def save_wavlm(folder):
    (folder / "vocab.json").write_text(json.dumps(TOKENS))
    shape = {"num_hidden_layers": 1, "num_attention_heads": 2, "conv_dim": [8] * 7}
    hf.WavLMForCTC(hf.WavLMConfig(**SMALL, **shape)).save_pretrained(folder)
    tokenizer = hf.Wav2Vec2CTCTokenizer(folder / "vocab.json")
    hf.Wav2Vec2Processor(hf.Wav2Vec2FeatureExtractor(), tokenizer).save_pretrained(folder)


def save_moonshine(folder):
    shape = {
        "encoder_num_hidden_layers": 1,
        "decoder_num_hidden_layers": 1,
    }
    shape |= {"encoder_num_attention_heads": 2, "decoder_num_attention_heads": 2}
    model = hf.MoonshineForConditionalGeneration(hf.MoonshineConfig(**SMALL, **shape))
    torch.nn.init.normal_(model.model.decoder.layers[0].encoder_attn.o_proj.weight)
    model.generation_config.suppress_tokens = [0, 1, 2, 3]
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel(TOKENS, "<unk>"))
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>")
    hf.Wav2Vec2Processor(hf.Wav2Vec2FeatureExtractor(), tokenizer).save_pretrained(folder)


@pytest.mark.parametrize("save", [save_wavlm, save_moonshine])
def test_it_writes_what_the_pipeline_does_without_its_own_code(save, tmp_path):
    (folder := tmp_path / "model").mkdir()
    torch.manual_seed(0)
    save(folder)
    search = {"num_beams": 1, "max_new_tokens": 26} if save is save_moonshine else {}
    expected = hf.pipeline("automatic-speech-recognition", str(folder))(CLIP, **search)["text"]
    model = speechmill.load(folder)
    assert model.recipe == "transformers"
    assert expected and model._model.network.transcribe([CLIP], ["en"]) == [expected]
    text = model.transcribe(CLIP)  # With no language.

    soundfile.write(tmp_path / "a.wav", CLIP, 16_000, "FLOAT")
    (tmp_path / "rows.tsv").write_text("path\ttext\tlanguage\na.wav\tbad\ten\n")
    with chdir(tmp_path):
        words = ["evaluate", "model", "rows.tsv", "--out", "scores"]
        CliRunner().invoke(app, words, catch_exceptions=False)
    assert pq.read_table(tmp_path / "scores/utterances.parquet")["hypothesis"].to_pylist() == [text]

    name_own_code(folder, tmp_path)
    with pytest.raises(UserError, match="needs code of its own"):
        speechmill.load(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "bert"}, '"bert" model, with which neither a recipe nor transformers'),
        ({"model_type": "own", "auto_map": {"AutoModel": "own.Own"}}, "needs code of its own"),
        ({"model_type": "wavlm"}, "lacks model.safetensors"),
    ],
)
def test_what_cannot_transcribe_is_refused(config, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=message):
        speechmill.load(tmp_path)
