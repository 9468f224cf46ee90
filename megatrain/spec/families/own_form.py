"""megatrain's own form, which holds any model that belongs to no family of transformers.

Its config.json has our whole `model` section, and its tensors have the names that their specs publish. So it holds
every kind of layer, including those registered from outside the package. transformers refuses its `model_type`, and
thus never computes such a model wrongly.
"""

from megatrain.errors import UserError
from megatrain.spec.family import Family, Settings


class OwnForm(Family):
    model_type = "megatrain"
    architecture = "MegatrainForCausalLM"
    loads_elsewhere = False

    def unsupported(self) -> list[str]:
        return []

    @classmethod
    def read_settings(cls, given: Settings) -> Settings:
        model = given.get("model")
        if not isinstance(model, dict):
            raise UserError("its `model` must be an object with the model's keys")
        return model

    def write_settings(self) -> Settings:
        return {"model": self.model.model_dump(mode="json")}
