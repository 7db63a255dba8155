"""A large float32 file keeps its dtype through the commands, with the results of its float64 copy."""

import numpy as np

from nnfuse.data import DataSource, load_table
from nnfuse.data.table import TrainingSet


def test_commands_keep_dtype_and_results(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("nnfuse.array_types._MIN_COMPACT_ELEMENTS", 1000)
    rng = np.random.default_rng(0)
    values = rng.uniform(0, 255, (150, 12)).astype(np.float32)
    values[100:110] = values[:10]
    labels = (values[:, 0] > 128).astype(int)
    outputs = []
    for stored_dtype in (np.float32, np.float64):
        np.savez(tmp_path / "vectors.npz", X=values.astype(stored_dtype), y=labels)
        table = load_table(DataSource(str(tmp_path / "vectors.npz")))
        assert table.values.dtype == TrainingSet.from_table(table).compact_values.dtype == stored_dtype
        model_path, predictions_path = (tmp_path / f"{len(outputs)}.{suffix}" for suffix in ("nnfuse", "csv"))
        cli("fit", "vectors.npz", "-o", model_path, "--classifier", "knn", "-k", "3")
        cli("predict", model_path, "vectors.npz", "--neighbors", "-o", predictions_path)
        outputs.append((table.checksum, cli("describe", "vectors.npz", "--json").stdout, predictions_path.read_text()))
    assert outputs[0] == outputs[1]
