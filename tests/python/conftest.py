"""These are programs for a machine with NPUs. tests/emulated_npu runs them on emulated ones."""

collect_ignore = ["smoke", "st"]
