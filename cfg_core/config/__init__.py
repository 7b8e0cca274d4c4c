"""The study config: its schema, its loading, its data-dependent defaults and its search spaces."""
