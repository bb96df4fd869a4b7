"""Computing plain weights from a quantizer's codes and scales: a module for each layout."""
