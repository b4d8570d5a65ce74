"""Disables redundant work in Triton's interpreter, which takes most of its run time."""

import dataclasses


def disable_redundant_work(monkeypatch):
    from triton.runtime import interpreter

    patch_language, launch, seen = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once_for_each_module(function):
        """It patches all of triton.language again at every call of a helper."""
        if function.__module__ in seen:
            return None
        seen.add(function.__module__)
        return patch_language(function)

    def fresh_launch(*args, **kwargs):
        seen.clear()
        return launch(*args, **kwargs)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once_for_each_module)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", fresh_launch)
    # It redoes each integer operation in 64 bits, for an assertion that it makes only when debugging.
    builder = interpreter.interpreter_builder
    options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    monkeypatch.setattr(builder, "options", options)
