"""What the figures were measured on."""

import jax

from .workers import Setting, serve


def describe(setting: Setting) -> dict:
    device = jax.devices()[0]
    return {
        "platform": device.platform,
        "device": device.device_kind,
        "device_bytes": (device.memory_stats() or {}).get("bytes_limit"),
    }


if __name__ == "__main__":
    serve(describe)
