"""`megatrain place`: a model's layers on devices, for pipelined inference."""

import json
import math
import re
from dataclasses import asdict
from itertools import groupby
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from megatrain.cli.options import AsJson
from megatrain.cli.output import amount, table
from megatrain.errors import UserError
from megatrain.files import expand_home

if TYPE_CHECKING:
    from megatrain.config import ModelConfig
    from megatrain.plan.serving import Deployment

MOST_LAYERS = 512
# For a model that is given by its sizes alone. These are Kimi K3's.
SHAPE = {"--hidden-size": 7168, "--cache-width": 576, "--linear-state-mb": 6.3}
TITLES = {
    "rule": "Each dense layer alone, linear layers packed",
    "consecutive": "The same, with only consecutive layers together",
    "tight": "Consecutive layers of any kind together",
    "spread": "Spread evenly, as `generate` does",
}


def _number(flag: str, text: str, kilo: int = 1000) -> float:
    """Reads 3e12, 3T, 256K and 262,144."""
    found = re.fullmatch(r"([-+]?(?:\d{1,3}(?:,\d{3})+|[\d_]*)\.?\d*(?:e[-+]?\d+)?) ?([kmbt]?)", text.strip().lower())
    try:
        return float(found[1].replace(",", "") if found else "") * kilo ** " kmbt".index((found and found[2]) or " ")
    except ValueError:
        raise UserError(f"{flag} must be a number such as 3e12, 671B or 256K, not {text!r}") from None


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
    from megatrain.plan import placement
    from megatrain.plan.devices import Device, find_device
    from megatrain.plan.serving import assess

    sizes = {
        "--params": None if params is None else _number("--params", params),
        "--active-params": None if active_params is None else _number("--active-params", active_params),
        **dict(zip(SHAPE, (hidden_size, cache_width, linear_state_mb), strict=True)),
    }
    counts = {"--linear-layers": linear_layers, "--dense-layers": dense_layers}
    tokens = None if context is None else _number("--context", context, kilo=1024)
    others = {"--weight-bits": weight_bits, "--kv-bits": kv_bits, "--device-memory-gb": device_memory_gb}
    for flag, value in (sizes | others | {"--context": tokens, "--requests": requests, "--devices": devices}).items():
        if value is not None and not 1e-9 <= value <= 1e18:
            raise UserError(f"{flag} must be a positive number, up to 1e18; got {value:g}")
    hardware = find_device(device or "h100") if device or not device_memory_gb else Device(memory_gb=device_memory_gb)
    hardware = hardware.replace(memory_gb=device_memory_gb or hardware.memory_gb)

    given = {flag: value for flag, value in (sizes | counts).items() if value is not None}
    if arguments:
        if given:
            raise UserError(f"{arguments[0]} has its own sizes; leave out {', '.join(given)}, or the model")
        model = _read_model(arguments)
        length, width = math.ceil(tokens or model.max_position_embeddings), model.hidden_size
        layers, notes = placement.model_layers(model, weight_bits, kv_bits, length), list[str]()
    else:
        length, width = math.ceil(tokens or 32768), int(hidden_size or SHAPE["--hidden-size"])
        layers, notes = _from_sizes(SHAPE | given, weight_bits, kv_bits * length / 8)
    if len(layers) > MOST_LAYERS + 2:
        raise UserError(f"place takes at most {MOST_LAYERS} layers, and this model has {len(layers) - 2}")

    placement.check_layers(layers, hardware.memory, requests)
    packings = {
        "rule": placement.dense_alone(layers, hardware.memory, requests, consecutive=False),
        "consecutive": placement.dense_alone(layers, hardware.memory, requests, consecutive=True),
        "tight": placement.tight(layers, hardware.memory, requests),
    }
    if devices:
        packings = {"spread": placement.spread(layers, devices), **packings}
    found = {name: assess(layers, packing, hardware, width, weight_bits) for name, packing in packings.items()}
    if devices and found["spread"].requests < requests:
        raise UserError(
            f"spread evenly over --devices {devices}, the layers leave no room for --requests {requests}; "
            f"it takes at least --devices {found['tight'].devices}"
        )
    notes = [
        "This is an illustration, not a measurement. Speeds are upper bounds from peak rates, without drafting.",
        f"{weight_bits:g}-bit weights, {kv_bits:g}-bit caches, requests of {length:,} tokens. GB is 10^9 bytes.",
        *notes,
        f"A hop takes {hardware.hop_us:g} µs and the time on the wire. Power is that of the devices alone."
        if hardware.memory_gb_per_s
        else "Speeds need a memory bandwidth: add --device.",
    ]
    largest = max(layer.weight_bytes for layer in layers)
    if as_json:
        (_, first), *rest = found.items()
        summary = dict(device=hardware.model_dump(), layers=len(layers), layer_bytes=round(largest), assumptions=notes)
        print(json.dumps(asdict(first) | {name: asdict(result) for name, result in rest} | summary))
    else:
        print(f"The largest layer has {amount(largest / 1e9)} GB of weights; a device has {hardware.memory_gb:g} GB.")
        print(*_describe(found), "Assumptions:\n" + "\n".join(f"- {note}" for note in notes), sep="\n")


def _read_model(arguments: list[str]) -> "ModelConfig":
    from megatrain.config import Config, load_config, with_overrides
    from megatrain.config.loading import validate
    from megatrain.hf import is_hf_folder, local_model, read_model_config
    from megatrain.plan.training import with_vocabulary
    from megatrain.train.resolve import read_command

    folder = expand_home(arguments[0])
    if folder.suffix not in (".yaml", ".yml", ".json"):  # a mistyped config is no hub name
        folder = local_model(arguments[0], weights=False)
    if is_hf_folder(folder):
        config = load_config(["data.seq_len=65"]).replace(model=read_model_config(folder))
        return (with_overrides(config, *arguments[1:]) if arguments[1:] else config).model
    return with_vocabulary(validate(Config, read_command(arguments).tree)).model


def _from_sizes(sizes: dict[str, Any], weight_bits: float, bytes_per_width: float) -> tuple[list[Any], list[str]]:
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
    distinct: dict[str, Deployment] = {}
    for name, result in found.items():
        if result not in distinct.values():
            distinct[TITLES[name]] = result
    overview: list[dict[str, object]] = [
        {"packing": title, "devices": p.devices, "requests held": f"{p.requests:,}"}
        | {"to fill the pipe": p.requests_to_fill_pipe, "hops": p.hops, "ms a token": amount(p.latency_s, 1e3)}
        for title, p in distinct.items()
    ]
    parts = ["", table(overview), ""]
    for title, result in distinct.items():
        holdings: list[dict[str, object]] = [
            {"device": number, "layers": _ranges(held.layers)}
            | {"kinds": ", ".join(f"{held.kinds.count(kind)} {kind}" for kind in dict.fromkeys(held.kinds))}
            | {"weights GB": amount(held.weight_bytes / 1e9), "cache room GB": amount(held.cache_room_bytes / 1e9)}
            | {"requests": amount(held.requests)}
            for number, held in enumerate(result.placement)
        ]
        speeds: list[dict[str, object]] = [
            {"micro-batch": row.micro_batch_size, "in flight": row.requests, "ms a token": amount(row.latency_s * 1e3)}
            | {"tokens/s": amount(row.tokens_per_s), "tokens/s per MW": amount(row.tokens_per_s_per_megawatt)}
            for row in result.throughput
        ]
        parts += [f"{title}:", *(table(rows) + "\n" for rows in (holdings, speeds) if rows)]
    return parts


def _ranges(names: list[str]) -> str:
    """Writes 3, 4, 5 as 3-5."""
    runs = groupby(enumerate(names), lambda item: int(item[1]) - item[0] if item[1].isdigit() else item[1])
    spans = [[name for _, name in run] for _, run in runs]
    return ", ".join(span[0] if len(span) == 1 else f"{span[0]}-{span[-1]}" for span in spans)
