import json


class FlightRecorder:
    def __init__(self):
        self.entries = []
        self.pg_config = {}

    def _dump_fr_trace_json(self, include_collectives, only_active):
        return json.dumps({"entries": self.entries, "pg_config": self.pg_config})


_distributed_c10d = FlightRecorder()
