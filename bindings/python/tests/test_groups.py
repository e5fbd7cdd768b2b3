"""Several devices, and the route that pins the file's own pages."""

import os
import shutil
from contextlib import nullcontext

import numpy as np
import pytest
from conftest import LAYERS, name

import hostpin


def down_proj(store, layer, expert):
    with store.fetch(layer, [expert]) as lease:
        return np.from_dlpack(lease[0].parts[0]).copy()


def test_each_layer_is_served_by_its_devices_store_and_reported_once(path, weights, tmp_path):
    devices = [{"device": "host", "layers": [3], "vram_budget": 0}, {"layers": range(3)}]
    with hostpin.StoreGroup(path, devices, backend="host", ram_budget="1 MiB") as group:
        assert [group.stores.index(group.store_of(layer)) for layer in LAYERS] == [1, 0]
        for layer in LAYERS:
            found = down_proj(group.store_of(layer), layer, 7)
            assert (found == weights[name(layer, 7, "down_proj")]).all()
        turns = []
        group.stores[1].take_turns(lambda: nullcontext(turns.append("taken")))
        group.end_token()
        assert turns == ["taken"]
        assert (group.stats()["tokens"], group.stats()["lookups"]) == (1, 2)
        assert group.waits()["disk_seconds"] == 0
        group.save_profile(tmp_path / "uses.csv")
        assert {it for it, uses in group.profile().items() if uses} == {(1, 7), (3, 7)}

        report = group.report()
        assert (report["experts"], report["ram"]["budget_bytes"]) == (16, 1 << 20)
        assert [it["tiers"]["vram"]["experts"] for it in report["devices"]] == [0, 2]
    for closed in (group.stats, group.stores[1].stats):
        with pytest.raises(hostpin.ArgumentError, match="closed"):
            closed()


def test_a_machines_cards_differ_and_progress_is_of_all(path):
    seen = []
    options = {"machine": "windows-dual-gpu", "progress": lambda *at: seen.append(at)}
    report = hostpin.StoreGroup(path, ["sim", "sim:0"], **options).report()
    assert [it["device"]["total_bytes"] >> 30 for it in report["devices"]] == [12, 4]
    assert seen[-1] == (report["expert_bytes"],) * 2


@pytest.mark.parametrize(
    ("devices", "options", "error", "cause"),
    [
        ("host", {}, hostpin.ArgumentError, "a list of `devices`"),
        (["host"], {"device": 0}, hostpin.ArgumentError, "no `device`"),
        (["metal:0"], {}, hostpin.ArgumentError, "devices: .*metal"),
        ([{"device": "host", "share": 1}], {}, TypeError, "devices: share: "),
        ([{"device": "host", "weight": 0}], {}, hostpin.ArgumentError, "positive"),
        (["host"] * 3, {}, hostpin.ArgumentError, "more than the layers"),
    ],
)
def test_bad_devices_are_refused_by_name(path, devices, options, error, cause):
    with pytest.raises(error, match=cause):
        hostpin.StoreGroup(path, devices, **options)


def test_a_file_that_is_pinned_in_place_is_served_until_it_shrinks(path, weights, tmp_path):
    copy = shutil.copy(path, tmp_path)
    with hostpin.Store(copy, backend="host", route="in-place") as store:
        report = store.report()
        assert (report["route"], report["ram"]["complement_bytes"]) == ("in-place", 0)
        assert (down_proj(store, 1, 7) == weights[name(1, 7, "down_proj")]).all()
        os.truncate(copy, 100)
        with pytest.raises(hostpin.FileError, match="the file shrank"):
            store.fetch(3, [7])
