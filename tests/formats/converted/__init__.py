"""Tiny datasets that FFCV, MosaicML Streaming and LitData wrote, and the samples that they hold."""
