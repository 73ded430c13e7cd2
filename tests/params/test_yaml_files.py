from speechmill.params.yaml_files import read_yaml


def test_each_reading_is_of_the_file_as_it_is_now(tmp_path):
    file = tmp_path / "params.yaml"
    file.write_text("a: [1]")
    read_yaml(file)["a"].append(2)
    assert read_yaml(file) == {"a": [1]}
    file.write_text("a: [3]")
    assert read_yaml(file) == {"a": [3]}
