"""Label or align the new recordings of each source that has `label`."""

from speechmill.stages import label, run_stage

if __name__ == "__main__":
    run_stage(label.run)
