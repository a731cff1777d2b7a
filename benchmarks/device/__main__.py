import json

from benchmarks.device import run

if __name__ == "__main__":
    print(json.dumps(run()))
