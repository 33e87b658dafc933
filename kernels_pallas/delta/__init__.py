"""The gated delta rule of linear attention: its interface and its XLA reference."""
