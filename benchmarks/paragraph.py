"""A voice's WER on a paragraph of 200 words with numbers, beside that on its sentences said apart.

`python -m benchmarks.paragraph MODEL`, for an English voice. The judge hears the paragraph as one
recording. A sentence is lost if fewer than half of its words are heard in their place.
"""

import argparse

import numpy as np
from rapidfuzz.distance import Levenshtein

import speechmill
from benchmarks.measure import print_table
from speechmill.text.normalize import normalize
from speechmill.text.spoken import write_out

_TEXT = """
The old mill stands 3 miles from the town, beside a slow brown river.
It was built in 1874, and for many years it gave work to 45 people.
When Mr. Baker bought it, the roof had fallen in and the wheel would not turn.
He paid $900 for the house, the garden and two small fields.
His friends told him that he had lost his mind.
Was it really worth so much trouble?
For 12 long months he rose before the sun and worked until it was dark.
He carried more than 600 stones up the hill, one at a time,
and he set each of them in its place with his own hands.
On the 21st of June the water ran over the wheel again.
About 250 people came to watch, and the children were given a day away from school.
Now the mill makes 80 bags of flour every week.
Nearly 30% of it is sold in the village, and the rest goes to the city by train.
Dr. Green, who lives across the road, says that she has never tasted better bread.
Next spring they hope to open a second shop.
"""
SENTENCES = _TEXT.strip().replace(",\nand", ", and").splitlines()


def words(text: str) -> list[str]:
    return normalize(write_out(text, "en"), "en").split()


def measure(voice: speechmill.Model, judge: speechmill.Model, seed: int) -> list[object]:
    def round_trip(text: str) -> list[str]:
        speech = voice.speak(text, "en", seed=seed)
        return words(judge.transcribe(speech.waveform, "en", sample_rate=speech.sample_rate))

    sentences = [*map(words, SENTENCES)]
    whole = [word for sentence in sentences for word in sentence]
    apart = sum(map(Levenshtein.distance, sentences, map(round_trip, SENTENCES)))
    edits = Levenshtein.editops(whole, round_trip(" ".join(SENTENCES)))
    is_wrong = np.zeros(len(whole), bool)
    is_wrong[[edit.src_pos for edit in edits if edit.tag != "insert"]] = True
    ends = np.cumsum([len(sentence) for sentence in sentences])[:-1]
    lost = sum(part.mean() > 0.5 for part in np.split(is_wrong, ends))
    rates = (f"{errors / len(whole):.1%}" for errors in (apart, len(edits)))
    return [seed, len(whole), *rates, f"{lost} of {len(sentences)}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--judge", default="openai/whisper-base")
    parser.add_argument("--seeds", type=int, default=1)
    args = parser.parse_args()
    voice, judge = speechmill.load(args.model), speechmill.load(args.judge)
    print_table(
        ["Seed", "Words said", "WER apart", "WER as a paragraph", "Sentences lost"],
        [measure(voice, judge, seed) for seed in range(args.seeds)],
    )


if __name__ == "__main__":
    main()
