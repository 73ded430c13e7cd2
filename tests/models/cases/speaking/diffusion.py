OVERFIT = {"steps": 200, "learning_rate": 0.01, "evaluate_every": 200}


def entry(folder):
    shape = {"layers": 1, "text_layers": 1, "width": 32, "heads": 2, "feed_forward": 32}
    sound = {"sample_rate": 16_000, "frame_rate": 50, "mel_bins": 16, "silence": 0.1}
    return {"recipe": "diffusion", "model": shape | sound}
