"""Imports cgx_py when the program imports torch, so that the program can set variables first."""

import functools
import importlib
import importlib.util
import os
import sys


def _import_cgx() -> None:
    if os.environ.get("_CGX_RUN", "off") == "off":
        return
    if importlib.util.find_spec("cgx_py") is None:
        if os.environ.get("_CGX_RUN_PREFIX") != sys.prefix:
            # A launcher imports torch too, but makes no model.
            modules = sys.modules["torch.nn.modules.module"]
            if register := getattr(modules, "register_module_parameter_registration_hook", None):
                register(lambda *_: _say_that_cgx_is_missing())
            return
        sys.path.append(os.path.abspath(os.path.join(_FOLDER, "..", "..", "..")))  # a checkout
    importlib.import_module("cgx_py")


@functools.lru_cache(None)
def _say_that_cgx_is_missing() -> None:
    if os.environ.get("LOCAL_RANK", "0") == "0" and sys.stderr:
        print(
            f"cgx: nothing is compressed or measured, since {sys.executable} has no cgx_py: "
            "install it for that Python",
            file=sys.stderr,
        )


_FOLDER = os.path.dirname(__file__)

if __name__ == "sitecustomize":
    _after_import = importlib.import_module("cgx_after_import").after_import
    _hosts = importlib.import_module("cgx_other_hosts")
    _hosts.unpack()
    _after_import("torch", _import_cgx)
    _after_import("deepspeed.launcher.multinode_runner", _hosts.export_through_deepspeed)
    _after_import("accelerate.utils.environment", _hosts.keep_out_of_deepspeed_env)
    sys.path[:] = [entry for entry in sys.path if entry != _FOLDER]
    # The installation's own, which this one hides, takes its place.
    _own = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    else:
        sys.modules[__name__] = _own
