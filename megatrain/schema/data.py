"""The `data` section: where the tokens come from, how raw text is read, and how sources are mixed."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, TypeAdapter, model_validator

from megatrain.schema.fields import OptionalSize, Section, Size, Stepwise, value_at

Text = Annotated[str, Field(min_length=1)]


class DataSource(Section):
    path: Text
    """Anything that `data.path` takes by itself."""
    weight: Stepwise | None = None
    """Its share of the samples, relative to the other weights, or `{step: weight}`. The default is its size."""
    text_field: Text | None = None
    """Replaces `data.text_field` for this source."""


def _sources(value: Any) -> Any:
    """Checks a list here, so that an error names the key and not each member of a union."""
    if isinstance(value, list) and value:
        return TypeAdapter(list[DataSource]).validate_python([{"path": v} if isinstance(v, str) else v for v in value])
    if value is None or (isinstance(value, str) and value):
        return value
    raise ValueError("give a path, or a list such as [{path: web, weight: 0.7}, {path: code, weight: 0.3}]")


class DataConfig(Section):
    path: Annotated[str | list[DataSource] | None, BeforeValidator(_sources)] = None
    """An input or output of `megatrain prepare`, files of tokens, or a list. The default is the embedded corpus."""
    seq_len: Size = 128
    """Tokens in one training sequence."""
    tokenizer: Text | None = None
    """A file, folder or hub name. The default is the prepared data's own, or one trained on the raw text."""
    vocab_size: Size = 4096
    """Size of the tokenizer that is trained when the data is raw text."""
    text_field: Text = "text"
    """The field or column of raw records that holds the text."""
    split_on: Text | None = None
    """What separates documents inside a raw text file; `\\n` is a line end. By default a file is one document."""
    quoting: Literal["csv", "none"] | None = None
    """Whether quotes in a table enclose cells (`csv`) or are text (`none`). By default an unclear TSV is refused."""
    validation_tokens: OptionalSize = None
    """Tokens held out of each source, in whole documents. The default is 2% of the source, up to 16.8 million."""
    mask_documents: bool = False
    """Keep attention and targets inside each document."""

    @model_validator(mode="after")
    def _weights_are_complete(self) -> Self:
        bare = [source.path for source in self.sources if source.weight is None]
        if 0 < len(bare) < len(self.sources):
            raise ValueError(f"{bare[0]} in data.path has no weight; give one to every source or to none")
        for step, weights in self.weights.items():
            if not any(weights):
                raise ValueError(f"every weight in data.path is 0 at step {step}; make one positive")
        return self

    @property
    def sources(self) -> list[DataSource]:
        return [DataSource(path=self.path)] if isinstance(self.path, str) else self.path or []

    @property
    def weights(self) -> dict[int, list[float]]:
        """Every source's weight, from each step at which one changes. Empty if none is given."""
        schedules = [source.weight for source in self.sources if source.weight]
        steps = sorted({step for schedule in schedules for step in schedule})
        return {step: [value_at(schedule, step) for schedule in schedules] for step in steps}
