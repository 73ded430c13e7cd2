"""Trains or extends a SentencePiece model, and restates it for the `tokenizers` library."""

import io
import re
from base64 import b64decode
from collections.abc import Mapping, Sequence
from typing import Any

from sentencepiece import SentencePieceProcessor, SentencePieceTrainer, sentencepiece_model_pb2
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

schema: Any = sentencepiece_model_pb2  # It makes its classes on import.
_SPACE = "▁"
_RESERVED = 1 + 256  # The unknown token, and the bytes.
_NORMAL = schema.ModelProto.SentencePiece.NORMAL


def train(sentences: Sequence[str], size: int) -> bytes:
    """A BPE model of up to `size` pieces, or more if the text has more characters than that.

    It changes no text, and spells in bytes a character that it never saw.
    """
    return bytes(_learn(sentences, size, "bpe").SerializeToString())


def extend(model: bytes, sentences: Sequence[str], new_pieces: int) -> bytes:
    """Adds the characters of `sentences` that `model` lacks, and pieces made with them.

    Old ids are unchanged, and so are the tokens of any text in the old characters.
    """
    proto, old = schema.ModelProto.FromString(model), SentencePieceProcessor(model_proto=model)
    taken = {piece.piece for piece in proto.pieces}
    known = {piece for piece in taken if len(piece) == 1}
    foreign = [
        word
        for sentence in sentences
        for word in old.normalize(sentence).replace(_SPACE, " ").split()
        if not known.issuperset(word)
    ]
    if not foreign or not new_pieces:
        return model
    learnt = _learn(foreign, _RESERVED + new_pieces, "bpe" if _is_bpe(proto) else "unigram")
    # BPE merges in order of score, so new pieces come last. A unigram model's are probabilities.
    below = min(piece.score for piece in proto.pieces) - 1 if _is_bpe(proto) else 0
    for piece in learnt.pieces:
        if piece.type == _NORMAL and not known.issuperset(piece.piece) and piece.piece not in taken:
            proto.pieces.add(piece=piece.piece, score=piece.score + below)
    proto.trainer_spec.vocab_size = len(proto.pieces)
    return bytes(proto.SerializeToString())


def pieces_of(model: bytes) -> list[str]:
    return [piece.piece for piece in schema.ModelProto.FromString(model).pieces]


def from_tokenizer(saved: Mapping[str, Any], size: int) -> bytes | None:
    """The first `size` tokens of a `tokenizer.json` that was made from a SentencePiece model."""
    model, proto, kinds = saved["model"], schema.ModelProto(), schema.ModelProto.SentencePiece
    if model["type"] == "Unigram":
        scored, unknown = dict(enumerate(model["vocab"])), model["unk_id"]
    else:  # BPE merges in order of score, and numbers its pieces in that order.
        scored = {number: (piece, -number) for piece, number in model["vocab"].items()}
        unknown = model["vocab"].get(model.get("unk_token"))
        proto.trainer_spec.model_type = schema.TrainerSpec.BPE
    added = {token["id"]: (token["content"], 0) for token in saved["added_tokens"]}
    if unknown is None or not (scored | added).keys() >= {*range(size)}:
        return None
    for number in range(size):
        piece, score = (added if number in added else scored)[number]
        kind = kinds.USER_DEFINED if number in added else _NORMAL
        if model.get("byte_fallback") and re.fullmatch("<0x[0-9A-F]{2}>", piece):
            kind, proto.trainer_spec.byte_fallback = kinds.BYTE, True
        proto.pieces.add(
            piece=piece, score=score, type=kinds.UNKNOWN if number == unknown else kind
        )
    spec, normalizer = proto.trainer_spec, saved["normalizer"] or {}
    spec.vocab_size, spec.unk_id, spec.bos_id, spec.eos_id = size, unknown, -1, -1
    for step in normalizer.get("normalizers", [normalizer]):
        if rules := step.get("precompiled_charsmap"):
            proto.normalizer_spec.precompiled_charsmap = b64decode(rules)
    return bytes(proto.SerializeToString())


def as_tokenizer(model: bytes) -> Tokenizer:
    """Gives the same ids, for the stages that count tokens."""
    proto = schema.ModelProto.FromString(model)
    spec, rules = proto.trainer_spec, proto.normalizer_spec
    if _is_bpe(proto):
        ids = {piece.piece: number for number, piece in enumerate(proto.pieces)}
        scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == _NORMAL}
        merges = [
            (piece[:cut], piece[cut:])
            for piece in sorted(scores, key=lambda piece: -scores[piece])
            for cut in range(len(piece) - 1, 0, -1)
            if piece[:cut] in scores and piece[cut:] in scores
        ]
        tokenizer = Tokenizer(
            models.BPE(
                ids,
                merges,
                unk_token=proto.pieces[spec.unk_id].piece,
                fuse_unk=True,
                byte_fallback=spec.byte_fallback,
            )
        )
    else:
        # Transcripts may spell out "<unk>", which must stay text.
        scored = [(p.piece, p.score if p.type == _NORMAL else -1e4) for p in proto.pieces]
        tokenizer = Tokenizer(models.Unigram(scored, spec.unk_id, spec.byte_fallback))
    if rules.precompiled_charsmap:
        tokenizer.normalizer = normalizers.Sequence(
            [
                normalizers.Precompiled(rules.precompiled_charsmap),
                normalizers.Strip(),
                normalizers.Replace(Regex(" {2,}"), " "),
            ]
        )
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(
        prepend_scheme="always" if rules.add_dummy_prefix else "never"
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace(_SPACE, " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1),
        ]
    )
    return tokenizer


def _is_bpe(proto: Any) -> bool:
    return bool(proto.trainer_spec.model_type == schema.TrainerSpec.BPE)


def _learn(sentences: Sequence[str], size: int, kind: str) -> Any:
    characters, written = {_SPACE}, io.BytesIO()
    for sentence in sentences:
        characters.update(sentence)
    SentencePieceTrainer.train(
        sentence_iterator=iter(sentences),
        model_writer=written,
        model_type=kind,
        vocab_size=max(size, _RESERVED + len(characters)),
        hard_vocab_limit=False,
        character_coverage=1.0,
        byte_fallback=True,
        normalization_rule_name="identity",
        max_sentence_length=2**20,
        bos_id=-1,
        eos_id=-1,
        num_threads=1,  # The result must not depend on the machine.
        minloglevel=2,
    )
    proto = schema.ModelProto.FromString(written.getvalue())
    # NeMo lists the pieces in its configuration, where these two would not be plain text.
    for piece in [p for p in proto.pieces if p.piece == "???" or "${" in p.piece]:
        proto.pieces.remove(piece)
    return proto
