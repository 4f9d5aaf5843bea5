"""What a notebook shows: controls for parameters, and metadata as a tree."""

import colorsys
import importlib
import io
import re
from collections.abc import Callable, Collection, Mapping
from types import ModuleType
from typing import Any

from tensorferry._errors import InvalidArgumentError
from tensorferry.apps._formats.operations import RTPOp
from tensorferry.apps._parameters import NamedParameter, ParametersByKernel

_Description = Mapping[str, Any]
_Kernel = dict[str, NamedParameter]


class Metadata(dict[str, Any]):
    """A dict that JupyterLab shows as a tree, as it does the dicts inside it."""

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        return Metadata(value) if type(value) is dict else value

    def _repr_json_(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return dict(self), {"expanded": False, "root": "root"}


def _extra(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(
            f"notebook output needs {name}: pip install 'tensorferry[widgets]'"
        ) from error


def show_svg(svg: str) -> None:
    notebook = _extra("IPython.display")
    notebook.display(notebook.SVG(svg))


def show_sliders(parameters: ParametersByKernel, hidden: Collection[str]) -> list[Any]:
    """Show a slider over the range of each parameter's C type, and return the controls."""

    def slider(kernel: _Kernel, name: str) -> list[Any]:
        if name in hidden:
            return []
        match = re.fullmatch(r"(u?)int(8|16|32)_t", kernel[name]["dtype"])
        unsigned, bits = (bool(match[1]), int(match[2])) if match else (False, 32)
        low = 0 if unsigned else -(1 << bits - 1)
        return _slider(kernel, name, {"min": low, "max": low + (1 << bits) - 1})

    return _show_rows(parameters, slider)


def show_widgets(
    parameters: ParametersByKernel, descriptions: Mapping[str, _Description]
) -> list[Any]:
    """Show the controls that ``descriptions`` asks for, and return them."""

    def described(kernel: _Kernel, name: str) -> list[Any]:
        if name not in descriptions:
            return []
        kind = descriptions[name].get("type")
        if kind not in _BUILDERS:
            raise InvalidArgumentError(
                f"the widget for {name} has the type {kind!r}, not {list(_BUILDERS)}"
            )
        try:
            return _BUILDERS[kind](kernel, name, descriptions[name])
        except KeyError as missing:
            raise InvalidArgumentError(f"the {kind} for {name} needs {missing}") from None

    return _show_rows(parameters, described)


def _show_rows(
    parameters: ParametersByKernel, build: Callable[[_Kernel, str], list[Any]]
) -> list[Any]:
    rows = [
        [control for name in kernel for control in build(kernel, name)]
        for kernel in parameters.values()
    ]
    for row in filter(None, rows):
        _extra("IPython.display").display(_extra("ipywidgets").HBox(row))
    return [control for row in rows for control in row]


def _control(kind: str, name: str, description: _Description, **traits: Any) -> Any:
    return getattr(_extra("ipywidgets"), kind)(
        description=description.get("name", name), style={"description_width": "auto"}, **traits
    )


def _bind(control: Any, trait: str, *writes: RTPOp) -> Any:
    """Make a trait of the control set one parameter, or a pair of them."""

    def update(change: Any) -> None:
        if change.new is not None:
            values = change.new if len(writes) > 1 else [change.new]
            for write, value in zip(writes, values, strict=True):
                write.value = value

    control.observe(update, trait)
    return control


def _slider(kernel: _Kernel, name: str, description: _Description) -> list[Any]:
    write = kernel[name]["seq_ref"]
    traits = {"min": description["min"], "max": description["max"], "value": write.value}
    return [_bind(_control("IntSlider", name, description, **traits), "value", write)]


def _dropdown(kernel: _Kernel, name: str, description: _Description) -> list[Any]:
    write, options = kernel[name]["seq_ref"], description["options"]
    index = write.value if 0 <= write.value < len(options) else None
    control = _control("Dropdown", name, description, options=options, index=index)
    return [_bind(control, "index", write)]


def _dropdown_pair(kernel: _Kernel, name: str, description: _Description) -> list[Any]:
    writes = kernel[name]["seq_ref"], kernel[description["pair"]]["seq_ref"]
    options, present = description["options"], [write.value for write in writes]
    value = next((pair for _, pair in options if list(pair) == present), None)
    control = _control("Dropdown", name, description, options=options, value=value)
    return [_bind(control, "value", *writes)]


def _range_slider(kernel: _Kernel, name: str, description: _Description) -> list[Any]:
    writes = kernel[name]["seq_ref"], kernel[description["rangehigh"]]["seq_ref"]
    traits = {
        "min": description["min"],
        "max": description["max"],
        "step": description.get("step", 1),
        "value": sorted(write.value for write in writes),
    }
    return [_bind(_control("IntRangeSlider", name, description, **traits), "value", *writes)]


def _hue_slider(kernel: _Kernel, name: str, description: _Description) -> list[Any]:
    (slider,) = _range_slider(kernel, name, description)
    bar = _extra("ipywidgets").Image(format="jpeg", value=_hue_bar(*slider.value))
    slider.observe(lambda change: setattr(bar, "value", _hue_bar(*change.new)), "value")
    return [slider, bar]


def _hue_bar(low: int, high: int) -> bytes:
    """A JPEG of the hues in a range, white outside it."""
    colours = (colorsys.hsv_to_rgb(hue / 255, low <= hue <= high, 1) for hue in range(256))
    line = bytes(round(255 * channel) for colour in colours for channel in colour)
    jpeg = io.BytesIO()
    _extra("PIL.Image").frombytes("RGB", (256, 16), line * 16).save(jpeg, format="jpeg")
    return jpeg.getvalue()


_BUILDERS = {
    "slider": _slider,
    "dropdown": _dropdown,
    "dropdownpair": _dropdown_pair,
    "rangeslider": _range_slider,
    "hueslider": _hue_slider,
}
