"""The changes to Transformers for which its quantizer interface has no hook."""
