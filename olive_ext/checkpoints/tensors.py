"""A checkpoint's tensors, found under their family's names and brought into the layout that the graph builder takes."""

from collections.abc import Mapping

from olive_ext.checkpoints.family import Family
from olive_ext.checkpoints.mxfp4 import Mxfp4
from olive_ext.description import EXPERTS, Shapes
from olive_ext.errors import OliveExtError
from olive_ext.quant.prequantized import group_coded
from olive_ext.weights.layout import reshaped, row_range, transposed
from olive_ext.weights.recipe import Recipe
from olive_ext.weights.stack import EveryOtherRow, stacked

_FLOATS = ("float16", "bfloat16", "float32", "float64")
_PROJECTIONS = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
"""With their names in Mixtral and LFM2."""


def check_tensor(name: str, recipe: Recipe, shape: tuple[int, ...]) -> None:
    if recipe.shape != shape:
        raise OliveExtError(
            f"Tensor '{name}' has the shape {list(recipe.shape)}, but the config calls for {list(shape)}. "
            "Use the config that came with the weights."
        )


def _bands(whole: Recipe, height: int) -> list[Recipe]:
    return [row_range(whole, start, start + height) for start in range(0, whole.height, height)]


class Tensors:
    """What is taken moves from `rest` to `found`. What is not there is listed in `missing`, by its stored name."""

    def __init__(self, stored: Mapping[str, Recipe], family: Family, shapes: Shapes) -> None:
        self.rest, self.family, self.shapes = dict(stored), family, shapes
        self.found: dict[str, Recipe] = {}
        self.missing: list[str] = []

    def spellings(self, name: str) -> list[str]:
        for ours, theirs in self.family.spellings.items():
            if ours in name:
                return [name.replace(ours, other) for other in theirs]
        return [name]

    def locate(self, name: str) -> str:
        spellings = self.spellings(name)
        return next((spelling for spelling in spellings if spelling in self.rest), spellings[0])

    def take(self, name: str, shape: tuple[int, ...]) -> Recipe | None:
        recipe = self.rest.pop(name, None)
        if recipe is None:
            self.missing.append(name)
            return None
        check_tensor(name, recipe, shape)
        if recipe.dtype.name not in _FLOATS:
            raise OliveExtError(
                f"Tensor '{name}' has the type {recipe.dtype}, and no supported quantization_config explains it."
            )
        return recipe

    def spare_bias(self, name: str, weight: Recipe) -> Recipe | None:
        """AutoGPTQ gives every module a bias, of zeros where the model has none. Adding it is right either way."""
        bias = name.removesuffix("weight") + "bias"
        return self.take(bias, weight.shape[:1]) if bias in self.rest and group_coded(weight) else None

    def plain(self, name: str) -> None:
        if recipe := self.take(stored := self.locate(name), self.shapes[name]):
            self.found[name], bias = recipe, name.removesuffix("weight") + "bias"
            if bias not in self.shapes and (spare := self.spare_bias(stored, recipe)):
                self.found[bias] = spare

    def fused(self, name: str, parts: list[str]) -> None:
        heights, start = [self.shapes[part][0] for part in parts], 0
        if whole := self.take(name, (sum(heights), self.shapes[parts[0]][1])):
            for part, height in zip(parts, heights, strict=True):
                self.found[part] = row_range(whole, start, start := start + height)

    def experts(self, layer: str) -> None:
        module = f"{layer}.{EXPERTS}"
        names = [f"{module}.{projection}.weight" for projection in _PROJECTIONS]
        if self.family.interleaves_experts:
            self._interleaved(module, names)
        elif self.locate(f"{module}.gate_up_proj") in self.rest or not self._separate(module):
            count, inner, hidden = self.shapes[names[0]]
            if both := self.take(self.locate(f"{module}.gate_up_proj"), (count, 2 * inner, hidden)):
                halves = _bands(both, inner)
                self.found |= {names[0]: stacked(halves[::2]), names[1]: stacked(halves[1::2])}
            if down := self.take(self.locate(f"{module}.down_proj"), (count, hidden, inner)):
                self.found[names[2]] = down

    def _separate(self, module: str) -> bool:
        """A tensor for each projection of each expert, if that is the layout."""
        options = [
            (home, names) for home in self.spellings(module) for names in zip(*_PROJECTIONS.items(), strict=True)
        ]
        layout = next((one for one in options if any(f"{one[0]}.0.{n}.weight" in self.rest for n in one[1])), None)
        if layout is None:
            return False
        for ours, theirs in zip(_PROJECTIONS, layout[1], strict=True):
            count, height, width = self.shapes[f"{module}.{ours}.weight"]
            names = [f"{layout[0]}.{index}.{theirs}.weight" for index in range(count)]
            parts = [part for name in names if (part := self.take(name, (height, width)))]
            if len(parts) == count:
                self.found[f"{module}.{ours}.weight"] = stacked(parts)
                if first := self.spare_bias(names[0], parts[0]):
                    others = (self.take(name.removesuffix("weight") + "bias", (height,)) for name in names[1:])
                    self.found[f"{module}.{ours}.bias"] = stacked([first, *filter(None, others)])
        return True

    def _interleaved(self, module: str, names: list[str]) -> None:
        """gpt-oss alternates gate and up features. Its floats have a column for each, and its MXFP4 a row."""
        count, inner, hidden = self.shapes[names[0]]
        for stem, parts, height, width in (
            ("gate_up", names[:2], 2 * inner, hidden),
            ("down", names[2:], hidden, inner),
        ):
            name = f"{module}.{stem}_proj"
            packed = isinstance(self.rest.get(name), Mxfp4)
            weight = self.take(name, (count, height, width) if packed else (count, width, height))
            bias = self.take(f"{name}_bias", (count, height))
            if weight and bias:
                weight = weight if packed else stacked(list(map(transposed, _bands(weight, width))))
                for parity, part in enumerate(parts):
                    own_weight, own_bias = weight, bias
                    if len(parts) > 1:
                        own_weight = EveryOtherRow(weight, parity)
                        own_bias = reshaped(EveryOtherRow(reshaped(bias, (count, height, 1)), parity), (count, inner))
                    self.found |= {part: own_weight, part.removesuffix("weight") + "bias": own_bias}
