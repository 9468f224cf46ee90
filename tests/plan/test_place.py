"""`megatrain place`."""

import json
from itertools import combinations, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatrain.config import load_config
from megatrain.config.loading import to_yaml
from megatrain.plan import split_units
from megatrain.plan.placement import ServedLayer, dense_alone, tight
from tests.plan.commands import run

K3 = "place --params 3e12 --linear-layers 69 --dense-layers 24 --weight-bits 4 --kv-bits 8 --context 256K"


@pytest.mark.parametrize("device", ["--device wse-3t", "--device 'Cerebras WSE-3T'", "--device-memory-gb 44"])
def test_cerebras_sizing_of_kimi_k3(capsys, device):
    found = run(capsys, f"{K3} {device} --json")
    assert (found["devices"], found["consecutive"]["devices"], found["tight"]["devices"]) == (59, 70, 47)
    kinds = [held["kinds"] for held in found["placement"]]
    assert (kinds.count(["dense"]), kinds.count(["linear"] * 2), kinds.count(["linear"])) == (24, 34, 1)
    order = [kind for held in found["consecutive"]["placement"] for kind in held["kinds"]]
    assert order == ["linear", "linear", "linear", "dense"] * 23 + ["dense"]
    layer, cache = 1.5e12 / 93, 576 * 256 * 1024
    assert round(found["layer_bytes"] / 1e9, 1) == 16.1
    assert found["requests"] == (44e9 - layer) // cache
    assert found["tight"]["requests"] == (44e9 - 2 * layer) // (cache + 6.3e6)


def test_speeds_by_hand(capsys, tmp_path):
    keys = "memory_gb: 3, memory_gb_per_s: 1000, hop_us: 500, watts: 250"
    (path := tmp_path / "mine.yaml").write_text(f"{{{keys}}}")
    line = f"place --params 4B --dense-layers 4 --cache-width 500 --context 1e5 --device {path} --json"
    found = run(capsys, line)  # a layer is 1 GB, and a request's cache 0.1 GB
    assert (found["devices"], found["requests"], found["requests_to_fill_pipe"], found["hops"]) == (4, 20, 4, 4)
    assert found["latency_s"] == pytest.approx(4 * (1.1e-3 + 0.5e-3))
    rows = {row["micro_batch_size"]: row for row in found["throughput"]}
    assert rows[4]["tokens_per_s"] == pytest.approx(16 / (4 * (1.4e-3 + 0.5e-3)))
    assert rows[4]["tokens_per_s_per_megawatt"] == pytest.approx(rows[4]["tokens_per_s"] * 1000)
    assert rows[16]["requests"] == 16 and 32 not in rows


def test_text_says_what_it_is(capsys):
    text = run(capsys, f"{K3} --device wse-3t")
    assert all(part in text for part in ("16.1 GB", " 59 ", " 70 ", "2 µs", "illustration"))


def test_config_run_folder_and_hugging_face_folder_agree(capsys, tmp_path):
    config, options = load_config(["moonlight-16b"]), "--device-memory-gb 4 --context 4K --json"
    for name in ("run", "hf"):
        (tmp_path / name).mkdir()
    (tmp_path / "run" / "config.yaml").write_text(to_yaml(config))
    fields = {**config.model.model_dump(exclude_unset=True), "model_type": "deepseek_v3"}
    (tmp_path / "hf" / "config.json").write_text(json.dumps(fields))
    found = run(capsys, f"place moonlight-16b {options}")
    assert found == run(capsys, f"place {tmp_path}/run {options}") == run(capsys, f"place {tmp_path}/hf {options}")
    assert found["devices"] == 27
    assert sum(held["weight_bytes"] for held in found["tight"]["placement"]) == 15_960_108_544


def test_kimi_linear_has_linear_layers(capsys):
    found = run(capsys, "place kimi-linear-48b --device-memory-gb 5 --context 1M --json")
    kinds = [kind for held in found["placement"] for kind in held["kinds"]]
    assert (kinds.count("linear"), kinds.count("dense"), found["devices"]) == (20, 7, 17)


def test_generate_uses_the_split_that_place_shows(capsys):
    shown = run(capsys, "place deepseek-v3 --devices 16 --json")["placement"]
    spans = split_units(load_config(["deepseek-v3"]).model, 16)
    assert [len(held["layers"]) for held in shown] == [*map(len, spans[:-1]), len(spans[-1]) - 1]
    assert [unit for span in spans for unit in span] == list(range(64))


@given(
    st.lists(
        st.tuples(st.sampled_from(["linear", "dense"]), st.integers(1, 8), st.integers(1, 2)), min_size=1, max_size=7
    )
)
def test_packings_hold_every_layer_and_tight_is_the_fewest(sizes):
    layers = [ServedLayer(str(index), *size) for index, size in enumerate(sizes)]

    def fit(packing):
        return all(sum(layers[index].bytes_for(2) for index in held) <= 12 for held in packing)

    for packing in (dense_alone(layers, 12, 2, False), dense_alone(layers, 12, 2, True), tight(layers, 12, 2)):
        assert fit(packing) and sorted(index for held in packing for index in held) == list(range(len(layers)))
    if (count := len(tight(layers, 12, 2))) > 1:
        for cuts in combinations(range(1, len(layers)), count - 2):
            assert not fit([range(*ends) for ends in pairwise([0, *cuts, len(layers)])])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{K3} --device-memory-gb 16", "larger than the device's 16 GB"),
        (f"{K3} --device wse-3t --requests 1000", "--requests"),
        (f"{K3} --device wse-9", "unknown device"),
        (f"{K3} --device-memory-gb 0", "--device-memory-gb must be a positive number"),
        (f"{K3} --device-memory-gb nan", "--device-memory-gb must be a positive number"),
        (f"{K3} --context=-1", "--context must be a positive number"),
        (f"{K3} --params lots", "--params must be a number"),
        (f"{K3} --dense-layers=-1", "negative"),
        (f"{K3} --devices 2", "at least --devices"),
        (f"{K3} --active-params 4T", "more than --params"),
        (f"{K3} tiny", "has its own sizes"),
        ("place --params 1e9", "must add up to a positive number"),
        ("place", "give a config"),
    ],
)
def test_bad_input(capsys, line, message):
    assert message in run(capsys, line, code=2)
