"""What a pickled client holds. Engines log and store their tasks, so it is never a password."""

from typing import Any

from dfastllm.broker.redis.url import without_passwords
from dfastllm.settings import QueueSettings, gather


def portable(settings: QueueSettings) -> dict[str, Any]:
    """Return the settings without their secrets."""
    url = without_passwords(settings.redis_url)
    return settings.model_dump(exclude={"redis_password"}) | {"redis_url": url}


def with_own_passwords(values: dict[str, Any]) -> QueueSettings:
    """Return those settings, with the passwords that this process's environment has."""
    own_url = gather(QueueSettings, None, {}).get("redis_url")
    if own_url and without_passwords(own_url) == values["redis_url"]:
        values = values | {"redis_url": own_url}
    return QueueSettings.load(None, **values)
