"""External models, which a study does not train: pretrained flows, external samplers and sample files."""
