"""`megatrain place` lays a model's layers on devices for pipelined inference, and says what they could serve.

The model is a real one, or is given by its sizes alone. This file reads the options and prints the answer;
`plan/placement.py` and `plan/serving.py` work it out.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from megatrain.cli.options import AsJson
from megatrain.cli.output import amount, table
from megatrain.errors import UserError
from megatrain.files import expand_home

if TYPE_CHECKING:
    from megatrain.config import ModelConfig
    from megatrain.plan.devices import Device
    from megatrain.plan.placement import Packing, ServedLayer
    from megatrain.plan.serving import Deployment

MOST_LAYERS = 512
DEFAULT_SIZES = {"--hidden-size": 7168, "--cache-width": 576, "--linear-state-mb": 6.3}
"""For a model that is given by its sizes alone. These are Kimi K3's."""
DEFAULT_CONTEXT = 32768
TITLES = {
    "rule": "Each dense layer alone, linear layers packed",
    "consecutive": "The same, with only consecutive layers together",
    "tight": "Consecutive layers of any kind together",
    "spread": "Spread evenly, as `generate` does",
}
"""The heading of each packing, by its key in `--json`."""
_NUMBER = re.compile(
    r"""
    (?P<digits> [-+]? (?: \d{1,3} (?:,\d{3})+ | [\d_]* ) \.? \d* (?: e [-+]? \d+ )? )
    [ ]? (?P<suffix> [kmbt]? )
    """,
    re.VERBOSE,
)
_POWERS = {"": 0, "k": 1, "m": 2, "b": 3, "t": 4}


def place(
    arguments: Annotated[list[str] | None, Argument(metavar="[CONFIG|MODEL] [section.key=value]...")] = None,
    params: Annotated[str | None, Option(help="Without a model: its parameters, as 3e12 or 3T.")] = None,
    active_params: Annotated[str | None, Option(help="Those that one token uses.  [default: all]")] = None,
    linear_layers: Annotated[int | None, Option(help="Layers with linear attention, whose state is fixed.")] = None,
    dense_layers: Annotated[int | None, Option(help="Layers with full attention, whose cache grows.")] = None,
    hidden_size: Annotated[int | None, Option(help="Values that pass between layers.  [default: 7168]")] = None,
    cache_width: Annotated[int | None, Option(help="Values a dense layer caches a token.  [default: 576]")] = None,
    linear_state_mb: Annotated[float | None, Option(help="A linear layer's state a request.  [default: 6.3]")] = None,
    weight_bits: Annotated[float, Option(help="Bits of one weight.")] = 8,
    kv_bits: Annotated[float, Option(help="Bits of one cached value.")] = 16,
    context: Annotated[str | None, Option(help="Tokens a request; K is 1024.  [default: the model's, or 32K]")] = None,
    device: Annotated[str | None, Option(help="h100 (default), h800, h200, b200, a100, wse-3t or a YAML file.")] = None,
    device_memory_gb: Annotated[float | None, Option(help="Memory of one device, in 10^9 bytes.")] = None,
    requests: Annotated[int, Option(help="Leave every device room for at least this many.")] = 1,
    devices: Annotated[int | None, Option(help="Spread the layers over this many devices.")] = None,
    as_json: AsJson = False,
) -> None:
    """Lay whole layers on devices for pipelined inference: how many it takes, and what they could serve."""
    from megatrain.plan.placement import model_layers
    from megatrain.plan.serving import assess

    sizes = {
        "--params": _number("--params", params),
        "--active-params": _number("--active-params", active_params),
        "--hidden-size": hidden_size,
        "--cache-width": cache_width,
        "--linear-state-mb": linear_state_mb,
    }
    tokens = _number("--context", context, kilo=1024)
    _check_positive(sizes)
    _check_positive({"--weight-bits": weight_bits, "--kv-bits": kv_bits, "--device-memory-gb": device_memory_gb})
    _check_positive({"--context": tokens, "--requests": requests, "--devices": devices})
    hardware = _hardware(device, device_memory_gb)

    sizes |= {"--linear-layers": linear_layers, "--dense-layers": dense_layers}
    given = {flag: value for flag, value in sizes.items() if value is not None}
    model_notes: list[str] = []
    if arguments:
        if given:
            raise UserError(f"{arguments[0]} has its own sizes; leave out {', '.join(given)}, or the model")
        model = _read_model(arguments)
        length, width = math.ceil(tokens or model.max_position_embeddings), model.hidden_size
        layers = model_layers(model, weight_bits, kv_bits, length)
    else:
        length, width = math.ceil(tokens or DEFAULT_CONTEXT), int(hidden_size or DEFAULT_SIZES["--hidden-size"])
        layers, model_notes = _from_sizes(DEFAULT_SIZES | given, weight_bits, kv_bits * length / 8)
    if (blocks := len(layers) - 2) > MOST_LAYERS:  # besides the embedding and the head
        raise UserError(f"place takes at most {MOST_LAYERS} layers, and this model has {blocks}")

    packings = _packings(layers, hardware.memory, requests, devices)
    found = {name: assess(layers, packing, hardware, width, weight_bits) for name, packing in packings.items()}
    if devices and found["spread"].requests < requests:
        raise UserError(
            f"spread evenly over --devices {devices}, the layers leave no room for --requests {requests}; "
            f"it takes at least --devices {found['tight'].devices}"
        )

    notes = [
        "This is an illustration, not a measurement. Speeds are upper bounds from peak rates, without drafting.",
        f"{weight_bits:g}-bit weights, {kv_bits:g}-bit caches, requests of {length:,} tokens. GB is 10^9 bytes.",
        *model_notes,
    ]
    if hardware.memory_gb_per_s:
        notes.append(
            f"A hop takes {hardware.hop_us:g} µs and the time on the wire. Power is that of the devices alone."
        )
    else:
        notes.append("Speeds need a memory bandwidth: add --device.")
    largest = max(layer.weight_bytes for layer in layers)
    if as_json:  # the first packing's keys are at the top level, and each other is under its name
        (_, first), *others = found.items()
        summary = dict(device=hardware.model_dump(), layers=len(layers), layer_bytes=round(largest), assumptions=notes)
        print(json.dumps(asdict(first) | {name: asdict(other) for name, other in others} | summary))
    else:
        print(f"The largest layer has {amount(largest / 1e9)} GB of weights; a device has {hardware.memory_gb:g} GB.")
        print(*_describe(found), "Assumptions:\n" + "\n".join(f"- {note}" for note in notes), sep="\n")


def _number(flag: str, text: str | None, kilo: int = 1000) -> float | None:
    """Reads an option such as 3e12, 3T, 256K or 262,144, if it was given. K stands for `kilo`, and M for its square."""
    if text is None:
        return None
    if found := _NUMBER.fullmatch(text.strip().lower()):
        with suppress(ValueError):  # the pattern also matches text without a digit
            return float(found["digits"].replace(",", "")) * kilo ** _POWERS[found["suffix"]]
    raise UserError(f"{flag} must be a number such as 3e12, 671B or 256K, not {text!r}")


def _check_positive(options: Mapping[str, float | None]) -> None:
    for flag, value in options.items():
        if value is not None and not 1e-9 <= value <= 1e18:
            raise UserError(f"{flag} must be a positive number, up to 1e18; got {value:g}")


def _hardware(name: str | None, memory_gb: float | None) -> "Device":
    """The device that the two options ask for. With a size alone, it has no rates."""
    from megatrain.plan.devices import Device, find_device

    if memory_gb and not name:
        return Device(memory_gb=memory_gb)
    device = find_device(name or "h100")
    return device.replace(memory_gb=memory_gb) if memory_gb else device


def _packings(layers: list["ServedLayer"], memory: float, requests: int, devices: int | None) -> dict[str, "Packing"]:
    """Each way to pack the layers, by its key in `TITLES`. The one that the user asked for comes first."""
    from megatrain.plan.placement import check_layers, dense_alone, spread, tight

    check_layers(layers, memory, requests)
    packings = {"spread": spread(layers, devices)} if devices else {}
    packings["rule"] = dense_alone(layers, memory, requests, consecutive=False)
    packings["consecutive"] = dense_alone(layers, memory, requests, consecutive=True)
    packings["tight"] = tight(layers, memory, requests)
    return packings


def _read_model(arguments: list[str]) -> "ModelConfig":
    """The model of a config, a run, a checkpoint or a Hugging Face folder, with the keys that follow it applied."""
    from megatrain.config import Config, load_config, with_overrides
    from megatrain.config.loading import validate
    from megatrain.hf import is_hf_folder, local_model, read_model_config
    from megatrain.plan.training import with_vocabulary
    from megatrain.train.resolve import read_command

    folder = expand_home(arguments[0])
    if folder.suffix not in (".yaml", ".yml", ".json"):  # a mistyped config is no hub name
        folder = local_model(arguments[0], weights=False)
    if is_hf_folder(folder):
        # Only the model's keys count. A short sequence keeps the rest valid for a model with a short context.
        config = load_config(["data.seq_len=65"]).replace(model=read_model_config(folder))
        return (with_overrides(config, *arguments[1:]) if arguments[1:] else config).model
    return with_vocabulary(validate(Config, read_command(arguments).tree)).model


def _from_sizes(
    sizes: dict[str, Any], weight_bits: float, bytes_per_width: float
) -> tuple[list["ServedLayer"], list[str]]:
    """The layers of a model that is given by its options alone, and notes on what that assumes.

    `bytes_per_width` is what each value of `--cache-width` takes for a whole request.
    """
    from megatrain.plan.placement import even_layers

    linear, dense = sizes.get("--linear-layers", 0), sizes.get("--dense-layers", 0)
    if "--params" not in sizes:
        raise UserError(
            "give a config or a model folder, or sizes such as --params 3e12 --linear-layers 69 --dense-layers 24"
        )
    if min(linear, dense) < 0 or not 1 <= linear + dense <= MOST_LAYERS:
        raise UserError(
            f"--linear-layers and --dense-layers must add up to a positive number, at most {MOST_LAYERS}, and neither "
            f"may be negative; got {linear} and {dense}"
        )
    total, width, state = sizes["--params"], sizes["--cache-width"], sizes["--linear-state-mb"]
    if (active := sizes.get("--active-params", total)) > total:
        raise UserError(f"--active-params {active:g} is more than --params {total:g}")
    layers = even_layers(total, active, linear, dense, weight_bits, width * bytes_per_width, state * 1e6)
    return layers, [
        f"All layers are equal, and a token uses {active / total:.1%} of each (--active-params).",
        f"A dense layer caches {width} values a token (--cache-width).",
        f"A linear layer keeps {state:g} MB a request (--linear-state-mb).",
    ]


def _describe(found: dict[str, "Deployment"]) -> list[str]:
    """The answer as text: an overview, and then the tables of each packing that differs from those before it."""
    distinct: dict[str, Deployment] = {}
    for name, deployment in found.items():
        if deployment not in distinct.values():
            distinct[TITLES[name]] = deployment
    parts = ["", _overview_table(distinct), ""]
    for title, deployment in distinct.items():
        parts += [f"{title}:", _devices_table(deployment) + "\n"]
        if deployment.throughput:
            parts.append(_throughput_table(deployment) + "\n")
    return parts


def _overview_table(by_title: dict[str, "Deployment"]) -> str:
    rows: list[dict[str, object]] = [
        {
            "packing": title,
            "devices": deployment.devices,
            "requests held": f"{deployment.requests:,}",
            "to fill the pipe": deployment.requests_to_fill_pipe,
            "hops": deployment.hops,
            "ms a token": amount(deployment.latency_s, 1e3),
        }
        for title, deployment in by_title.items()
    ]
    return table(rows)


def _devices_table(deployment: "Deployment") -> str:
    rows: list[dict[str, object]] = [
        {
            "device": number,
            "layers": _ranges(held.layers),
            "kinds": ", ".join(f"{count} {kind}" for kind, count in Counter(held.kinds).items()),
            "weights GB": amount(held.weight_bytes / 1e9),
            "cache room GB": amount(held.cache_room_bytes / 1e9),
            "requests": amount(held.requests),
        }
        for number, held in enumerate(deployment.placement)
    ]
    return table(rows)


def _throughput_table(deployment: "Deployment") -> str:
    rows: list[dict[str, object]] = [
        {
            "micro-batch": speed.micro_batch_size,
            "in flight": speed.requests,
            "ms a token": amount(speed.latency_s * 1e3),
            "tokens/s": amount(speed.tokens_per_s),
            "tokens/s per MW": amount(speed.tokens_per_s_per_megawatt),
        }
        for speed in deployment.throughput
    ]
    return table(rows)


def _ranges(names: list[str]) -> str:
    """Joins layers' names, and writes 3, 4, 5 as 3-5."""
    runs: list[list[str]] = []
    for name in names:
        if runs and name.isdigit() and runs[-1][-1] == str(int(name) - 1):
            runs[-1].append(name)
        else:
            runs.append([name])
    return ", ".join(run[0] if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
