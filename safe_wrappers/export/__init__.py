"""A policy, its filter and its guard as one ONNX file."""

try:
    import onnxscript as _  # noqa: F401 (torch's exporter needs it, and it brings onnx)
except ImportError:
    raise ImportError('Exporting needs ONNX. In the safe_wrappers checkout, run: pip install ".[onnx]"') from None

from .policy import export_onnx

__all__ = ["export_onnx"]
