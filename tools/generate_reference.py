"""Generates the manual's reference pages for the config, the commands and the Python API. Run `make reference`."""

import inspect
import re
import textwrap
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jinja2
import typer.main
import yaml
from pydantic.fields import FieldInfo

import cfg_core
from cfg_core import registry
from cfg_core.cli.app import app
from cfg_core.config.distillation import DistillConfig
from cfg_core.config.schema import StudyConfig
from cfg_core.data.config import ConditionConfig
from cfg_core.flow.guidance import Guidance
from cfg_core.utils.base_config import BaseConfig, ComponentConfig, serialize_config

REFERENCE_DIRECTORY = Path(__file__).parents[1] / "docs/reference"
PAGE_NAMES = ("config.md", "commands.md", "python.md")

_PRESET_DIRECTORY = Path(cfg_core.__file__).with_name("config") / "presets"
_MAX_SIGNATURE_LENGTH = 90
_TABLE_HEADER_BY_SECTION = {"Args": "Argument", "Attributes": "Attribute", "Raises": "Raises"}


def format_row(*cells: str) -> str:
    """Return a row of a Markdown table, with each cell on one line."""
    escaped_cells = [" ".join(cell.split()).replace("|", r"\|") for cell in cells]
    return f"| {' | '.join(escaped_cells)} |"


def format_table(headers: list[str], rows: list[list[str]]) -> str:
    """Return a Markdown table."""
    separator = "|---" * len(headers) + "|"
    return "\n".join([format_row(*headers), separator, *(format_row(*row) for row in rows)])


def format_default(field: FieldInfo) -> str:
    """Return the default of `field` as users would write it in YAML, or "" if it is unset or empty."""
    if field.is_required():
        return ""
    value = serialize_config(field.get_default(call_default_factory=True, validated_data={}))
    if isinstance(value, list) and len(value) == 1:
        (value,) = value
    if value in (None, [], {}):
        return ""
    return f"`{yaml.safe_dump([value], default_flow_style=True).strip()[1:-1]}`"


def list_field_rows(config_class: type[BaseConfig], prefix: str = "", omitted: Collection[str] = ()) -> list[list[str]]:
    """Return the name, default and description of each field of `config_class` that users write.

    Raises:
        ValueError: If a field that is not in `omitted` has no description.
    """
    rows = []
    for name, field in config_class.model_fields.items():
        if field.exclude or name in omitted:
            continue
        if not field.description:
            raise ValueError(f"{config_class.__name__}.{name} has no description. Add Field(description=...).")
        rows.append([f"`{prefix}{name}`", format_default(field), field.description])
    return rows


def format_keys(config_class: type[BaseConfig], prefix: str = "", omitted: Collection[str] = ()) -> str:
    """Return the table of the config keys of `config_class`, each with `prefix`, except those in `omitted`."""
    return format_table(["Key", "Default", "Description"], list_field_rows(config_class, prefix, omitted))


def format_options(components: registry.Registry, base_class: type[ComponentConfig] = ComponentConfig) -> str:
    """Return the table of the options that each of `components` has in addition to those of `base_class`."""
    rows = []
    for name in components:
        rows += [[f"`{name}`", *row] for row in list_field_rows(components[name], omitted=base_class.model_fields)]
    return format_table(["Name", "Option", "Default", "Description"], rows)


def format_parameters(command: Any) -> str:
    """Return the table of the arguments and options of the Click `command`."""
    rows = []
    for parameter in command.params:
        if parameter.param_type_name == "option":
            name = ", ".join(parameter.opts)
        else:
            name = parameter.metavar or parameter.name.upper()
        has_default = parameter.default is not None and parameter.default is not False
        default = f"`{parameter.default}`" if has_default else ""
        rows.append([f"`{name}`", "Required" if parameter.required else default, parameter.help])
    return format_table(["Argument", "Default", "Description"], rows)


def format_signature(name: str, function: Any) -> str:
    """Return a code block with the signature of `function`, without `self` and without annotations."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    signature = name + str(inspect.Signature(parameters)).replace("'", '"')
    return f"```python\n{textwrap.fill(signature, _MAX_SIGNATURE_LENGTH, subsequent_indent='    ')}\n```"


def format_docstring(documented: Any) -> str:
    """Convert the Google-style docstring of `documented` to Markdown, with a table for each list of names."""
    blocks = []
    for block in inspect.cleandoc(documented.__doc__).split("\n\n"):
        section, _, body = block.partition(":\n")
        if section in _TABLE_HEADER_BY_SECTION:
            entries = re.findall(r"^    (\w+): (.*(?:\n        .*)*)", body, re.MULTILINE)
            rows = [[f"`{name}`", description] for name, description in entries]
            block = format_table([_TABLE_HEADER_BY_SECTION[section], "Description"], rows)
        elif section == "Returns":
            block = f"**Returns:** {' '.join(body.split())}"
        # An asterisk in a shape such as (N, *shape) would start emphasis.
        blocks.append(re.sub(r"\(\w+, \*\w+\)", r"`\g<0>`", block))
    return "\n\n".join(blocks)


def get_public_members(documented_class: type) -> dict[str, Any]:
    """Return the public methods and properties that `documented_class` itself defines and documents, by name."""
    return {name: member for name, member in vars(documented_class).items() if name[0] != "_" and member.__doc__}


def get_config_sections() -> dict[str, type[BaseConfig]]:
    """Return the class of each section of a config, by name."""
    defaults = {name: field.default for name, field in StudyConfig.model_fields.items()}
    sections = {name: type(default) for name, default in defaults.items() if isinstance(default, BaseConfig)}
    return sections | {"distill": DistillConfig}


def render_page(page_name: str) -> str:
    """Return the Markdown of the reference page `page_name`, which is one of `PAGE_NAMES`."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    helpers = [
        format_docstring,
        format_keys,
        format_options,
        format_parameters,
        format_signature,
        get_public_members,
        inspect.isclass,
        inspect.isfunction,
    ]
    page = environment.get_template(f"{page_name}.jinja").render(
        {helper.__name__: helper for helper in helpers},
        api={name: getattr(cfg_core, name) for name in ("open", *cfg_core.__all__)},
        commands=typer.main.get_group(app).commands,
        presets={name: (_PRESET_DIRECTORY / f"{name}.yaml").read_text("utf-8") for name in registry.PRESETS},
        registry=registry,
        sections=get_config_sections(),
        ComponentConfig=ComponentConfig,
        ConditionConfig=ConditionConfig,
        Guidance=Guidance,
        StudyConfig=StudyConfig,
    )
    notice = f"<!-- `make reference` generates this page from the code and tools/templates/{page_name}.jinja. -->"
    return f"{notice}\n\n{page.strip()}\n"


def main() -> None:
    """Write the reference pages."""
    for page_name in PAGE_NAMES:
        (REFERENCE_DIRECTORY / page_name).write_text(render_page(page_name), "utf-8")


if __name__ == "__main__":
    main()
