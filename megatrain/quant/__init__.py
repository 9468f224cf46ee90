"""Quantisation in plain torch: narrow number formats, block scaling, and the MXFP4 packing of experts' weights."""

from megatrain.quant.blocks import Quantized, quantize
from megatrain.quant.mxfp4 import pack_mxfp4, unpack_mxfp4

__all__ = ["Quantized", "pack_mxfp4", "quantize", "unpack_mxfp4"]
