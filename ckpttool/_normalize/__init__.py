"""From a checkpoint tree to flat weights: select, unwrap, rename, exclude, fit."""
