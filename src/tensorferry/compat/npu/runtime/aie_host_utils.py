"""``npu.runtime.aie_host_utils``."""

__all__ = ["print_dolphin"]

_DOLPHIN = r"""
              __/\___
          .-''       ''-.
        .'            o  \__
       /    ___.--\ \--..___>
      /  .-'       \/
   __/ .'
  <_   \
    \__/   ~~~~~~~~~~~~~~~~~~
"""


def print_dolphin() -> None:
    """Print the dolphin with which Riallto's programs announce a passed test."""
    print(_DOLPHIN)
