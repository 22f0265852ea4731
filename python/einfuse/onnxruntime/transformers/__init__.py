"""The one part of onnxruntime's tools that programs need to run a model. See `capi` for why imports are absolute."""
