import urllib.error
import urllib.request

from prometheus_client.parser import text_string_to_metric_families


def fetch(port, path):
    """Return a status and a body; status 0 if nothing listens."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"http://127.0.0.1:{port}{path}", timeout=10) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError:
        return 0, ""


def scrape(port):
    """Return the samples by name, or by (name, label values...)."""
    families = text_string_to_metric_families(fetch(port, "/metrics")[1])
    return {
        (s.name, *(s.labels[k] for k in sorted(s.labels))) if s.labels else s.name: s.value
        for family in families
        for s in family.samples
    }
