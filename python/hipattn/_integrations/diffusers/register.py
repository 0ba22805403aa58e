"""`register_diffusers`. Nothing imports diffusers until it is called."""

from enum import Enum


def register_diffusers() -> None:
    """Makes `set_attention_backend("hipattn")` available to diffusers' models."""
    try:
        from diffusers.models import attention_dispatch as dispatch

        from hipattn._integrations.diffusers.attention import attend
    except ImportError as error:
        raise ImportError("hipattn.register_diffusers needs diffusers 0.43: install it") from error
    name = _add_member(dispatch.AttentionBackendName, "hipattn")
    dispatch._AttentionBackendRegistry.register(name, supports_context_parallel=True)(attend)


def _add_member(names: type[Enum], value: str) -> Enum:
    """diffusers takes only the names in its enum, and Python has no call that extends one."""
    name = value.upper()
    if name not in names.__members__:
        member = str.__new__(names, value)  # type: ignore[type-var]
        member._name_, member._value_ = name, value
        setattr(names, name, member)
        names._member_map_[name] = names._value2member_map_[value] = member
        names._member_names_.append(name)
    return names[name]
