OVERFIT = {"steps": 200, "learning_rate": 0.01}
NEEDS = "omnivoice"
PRELOAD = ("omnivoice",)


def entry(folder):
    shape = {"layers": 1, "width": 32, "heads": 2, "key_value_heads": 1, "head_width": 16}
    codec = {"mel_bins": 16, "codes": 16, "frame_rate": 50}
    upstream = {"codebook_weights": [8, 8, 6, 6, 4, 4, 2, 2], "mask_ratio": [0, 1]}
    return {
        "recipe": "omnivoice",
        "model": shape | upstream | {"feed_forward": 32, "fitted_codec": codec},
        "batch": {"max_tokens": 512},
    }
