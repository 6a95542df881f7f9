"""Plan ahead, run the steps, collate, deliver and measure."""
