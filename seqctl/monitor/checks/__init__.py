"""The checks behind `status`, by topic. Each module has `findings(stores, overview)`, which only reads."""
