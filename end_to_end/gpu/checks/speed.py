"""Our save and restore beside stock Orbax's and a bare copy, each in fresh processes."""

import shutil

from .workers import Setting, require, work

_SAVERS = ("bare copy", "ours", "ours with the device snapshot", "stock Orbax")
_PAUSE_OVER_COPY, _SNAPSHOT_PAUSE_SECONDS = 1.2, 0.05


def compare(setting: Setting) -> dict:
    figures = {}
    for name in _SAVERS:
        figures[name] = found = work("timing", setting, "save", name)
        if name in ("ours", "stock Orbax"):
            found["restore"] = work("timing", setting, "restore", name)
            require(found["restore"].pop("digest") == found["digest"], f"{name} restored another state.")
        del found["digest"]
        shutil.rmtree(setting.folder / "timed", ignore_errors=True)
        print(f"{name}: {_summary(found)}", flush=True)

    copy, ours, snapshot, _ = ([save["pause_seconds"] for save in figures[name]["saves"]] for name in _SAVERS)
    ratios = [one / other for one, other in zip(ours, copy, strict=True)]
    aims = {
        f"a pause within {_PAUSE_OVER_COPY} times the bare copy": max(ratios) <= _PAUSE_OVER_COPY,
        f"a pause under {_SNAPSHOT_PAUSE_SECONDS} s with the snapshot": max(snapshot)
        < _SNAPSHOT_PAUSE_SECONDS,
    }
    for aim, met in aims.items():
        print(f"{'Met' if met else 'Missed'}: {aim}.")
    return {"figures": figures, "pause_over_bare_copy": ratios, "aims": aims}


def _summary(found: dict) -> str:
    def each(key: str) -> str:
        return " then ".join(f"{save[key]:.3f}" for save in found["saves"]) + " s"

    text = f"pause {each('pause_seconds')}; training lost {each('lost_seconds')}; save {each('seconds')}"
    if "restore" in found:
        text += f"; restore {found['restore']['seconds']:.2f} s"
    return f"{text}; {found['state_bytes'] / 2**30:.1f} GiB, peak {found['peak_device_bytes'] / 2**30:.1f}"
