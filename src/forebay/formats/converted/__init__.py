"""What FFCV, MosaicML Streaming and LitData have written."""
