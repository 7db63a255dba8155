"""Test the OpenML reader against a mock of its documented API. No network connection is opened."""

import hashlib
import io
import json
from urllib.error import HTTPError, URLError

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from nnfuse.data import DataSource, load_table

ARFF = b"""@relation made-up
@attribute key numeric
@attribute kind {a,b}
@attribute x numeric
@attribute zone {1,2}
@data
7,a,1.5,2
8,b,?,1
9,b,2.5,?
"""
COLUMNS = [("key", "numeric"), ("kind", "nominal"), ("x", "numeric"), ("zone", "nominal")]
DESCRIPTION = {
    "id": "41",
    "name": "made-up",
    "version": "1",
    "file_id": "41",
    "description": "",
    "format": "ARFF",
    "status": "active",
    "url": "https://openml.invalid/data/v1/download/41/made-up.arff",
    "default_target_attribute": "kind",
    "row_id_attribute": "key",
    "md5_checksum": hashlib.md5(ARFF).hexdigest(),
}
FEATURES = [
    {"index": str(index), "name": name, "data_type": kind, "is_ignore": "false", "number_of_missing_values": "0"}
    | {"is_target": str(name == "kind").lower(), "is_row_identifier": str(name == "key").lower()}
    for index, (name, kind) in enumerate(COLUMNS)
]
RESPONSES = {
    "/json/data/41": {"data_set_description": DESCRIPTION},
    "/json/data/features/41": {"data_features": {"feature": FEATURES}},
    "/json/data/qualities/41": {"data_qualities": {"quality": [{"name": "NumberOfInstances", "value": "3.0"}]}},
}


class MockResponse(io.BytesIO):
    def info(self):
        return {}


class MockOpenmlService:
    online = True

    def __call__(self, request, *_, **__):
        if not self.online:
            raise URLError("no route")
        if "/download/41" in request.full_url:
            return MockResponse(ARFF)
        for url_suffix, response in RESPONSES.items():
            if request.full_url.endswith(url_suffix):
                return MockResponse(json.dumps(response).encode())
        raise HTTPError(request.full_url, 412, "Unknown dataset", {}, io.BytesIO())


@pytest.fixture(autouse=True)
def service(monkeypatch, tmp_path):
    service = MockOpenmlService()
    monkeypatch.setattr("sklearn.datasets._openml.urlopen", service)
    monkeypatch.setattr("sklearn.datasets._openml.time.sleep", lambda _: None)
    monkeypatch.setenv("SCIKIT_LEARN_DATA", str(tmp_path / "cache"))
    return service


def test_cached_dataset_loads_offline(service):
    table = load_table(DataSource("openml:41"))
    assert (table.name, table.target_name, table.classes) == ("openml-41", "kind", ("a", "b"))
    assert [(feature.name, feature.kind) for feature in table.features] == COLUMNS[2:]
    assert_array_equal(table.values, [[1.5, 1], [np.nan, 0], [2.5, np.nan]])
    assert "key" in table.notes[0]
    service.online = False
    assert load_table(DataSource("openml:41")).checksum == table.checksum


@pytest.mark.parametrize("missing_count", ["0", "1"])
def test_targets_are_not_features_and_unlabeled_rows_are_skipped(monkeypatch, missing_count):
    monkeypatch.setitem(DESCRIPTION, "default_target_attribute", "kind,zone")
    monkeypatch.setitem(FEATURES[3], "is_target", "true")
    monkeypatch.setitem(FEATURES[3], "number_of_missing_values", missing_count)
    default_table, explicit_table = (
        load_table(DataSource("openml:41")),
        load_table(DataSource("openml:41", target="kind")),
    )
    assert (
        default_table.target_name,
        len(default_table.labels),
        explicit_table.target_name,
        len(explicit_table.labels),
    ) == (
        "zone",
        2,
        "kind",
        3,
    )
    assert [feature.name for table in (default_table, explicit_table) for feature in table.features] == ["x", "x"]
    assert "several targets; using the last, 'zone'" in " ".join(default_table.notes)
    assert "1 row with no label" in " ".join(default_table.notes)


@pytest.mark.parametrize(("key", "value"), [("status", "deactivated"), ("warning", "Leaks"), ("error", "Cut short")])
def test_openml_status_and_warnings_are_reported(monkeypatch, key, value):
    monkeypatch.setitem(DESCRIPTION, key, value)
    assert value in load_table(DataSource("openml:41")).notes[-1]


def test_uncached_dataset_offline_reports_network_error(cli, service):
    service.online = False
    assert "needs a network connection" in cli("describe", "openml:41", status=2).stderr


@pytest.mark.parametrize(("location", "message"), [("openml:42", "not found"), ("openml:glass", "as in openml:41")])
def test_invalid_dataset_id_is_rejected(cli, location, message):
    assert message in cli("describe", location, status=2).stderr


def test_date_attribute_is_read_online_and_from_cache(service, monkeypatch):
    content = ARFF.replace(b"x numeric", b"x date 'dd/MM/yyyy'").replace(b"1.5", b"02/01/1970")
    content = content.replace(b"2.5", b"01/02/1970")
    monkeypatch.setitem(globals(), "ARFF", content)
    monkeypatch.setitem(DESCRIPTION, "md5_checksum", hashlib.md5(content).hexdigest())
    monkeypatch.setitem(FEATURES[2], "data_type", "date")
    for service.online in (True, False):
        table = load_table(DataSource("openml:41", keep="x"))
        assert (table.target_name, [(feature.name, feature.kind) for feature in table.features]) == (
            "kind",
            COLUMNS[2:],
        )
        assert_array_equal(table.values, [[1, 1], [np.nan, 0], [31, np.nan]])
