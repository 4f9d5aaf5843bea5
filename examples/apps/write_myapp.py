"""Writes myapp.xclbin, and the files that go with it, into the current directory."""

from pathlib import Path

from tensorferry.apps import write_application

if __name__ == "__main__":
    graph = Path(__file__).with_name("myapp.mlir").read_text()
    print(f"wrote {write_application('myapp.xclbin', graph)}")
