"""The settings, masked."""

from typing import Annotated

from fastapi import Header, Response
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel

from windward.model.access import Right
from windward.model.errors import ForbiddenError, NotFoundError, suggestion
from windward.settings import masked
from windward.web.api.shapes import routes
from windward.web.guard import Visiting, needs
from windward.web.showing import shown
from windward.web.visit import Visit

router = routes("Config")

Accept = Annotated[str, Header()]


class Option(BaseModel):
    key: str
    value: str


class Section(BaseModel):
    name: str
    options: list[Option]


class Config(BaseModel):
    sections: list[Section]


def exposed(visit: Visit) -> dict[str, dict[str, str]]:
    if not visit.site.settings.api.expose_config:
        raise ForbiddenError("The settings are not exposed. Set [api] expose_config to True, or use `windward config`.")
    return {
        section: {key: shown(visit, value or "") for key, value in values.items()}
        for section, values in masked(visit.site.settings).items()
    }


@router.get("/config", response_model=Config)
@needs(Right.ADMINISTER)
def get_config(visit: Visiting, section: str | None = None, accept: Accept = "*/*") -> Config | Response:
    """As JSON, or with `Accept: text/plain` as a config file. It needs `[api] expose_config` too."""
    sections = exposed(visit)
    return _answer({section: _section(sections, section)} if section else sections, accept)


@router.get("/config/section/{section}/option/{option}", response_model=Config)
@needs(Right.ADMINISTER)
def get_config_value(visit: Visiting, section: str, option: str, accept: Accept = "*/*") -> Config | Response:
    if option not in (values := _section(exposed(visit), section)):
        raise NotFoundError(f"[{section}] has no setting {option[:50]!r}. {suggestion(option, values)}".strip())
    return _answer({section: {option: values[option]}}, accept)


def _section(sections: dict[str, dict[str, str]], name: str) -> dict[str, str]:
    if name not in sections:
        raise NotFoundError(f"There is no section {name[:50]!r}. {suggestion(name, sections)}".strip())
    return sections[name]


def _answer(sections: dict[str, dict[str, str]], accept: str) -> Config | Response:
    if accept.startswith("text/plain"):
        lines = []
        for name, values in sections.items():
            lines += [f"[{name}]", *(f"{key} = {value}" for key, value in values.items()), ""]
        return PlainTextResponse("\n".join(lines))
    return Config(
        sections=[
            Section(name=name, options=[Option(key=key, value=value) for key, value in values.items()])
            for name, values in sections.items()
        ]
    )
