"""Recurrent layers: the causal convolution, the gated delta rule and the selective scan."""
