"""The inference engine. It knows nothing of Redis or HTTP."""

import logging

# transformers imports torchao wherever it is installed, and that warns of nothing we use.
logging.getLogger("torchao").addFilter(lambda record: "Failed to load" not in record.getMessage())
logging.getLogger("torchao.kernel.intmm").setLevel(logging.ERROR)
logging.getLogger("torch.utils._pytree").addFilter(lambda record: "Enum" not in record.getMessage())
