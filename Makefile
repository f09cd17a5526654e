# Every target takes PG_CONFIG=/path/to/pg_config. The work is done in scripts/.
export PG_CONFIG

.PHONY: build up down env test lint bench

build:
	@scripts/build.sh release

up:
	@scripts/sandbox.sh up

down:
	@scripts/sandbox.sh down

env:
	@scripts/sandbox.sh env

test: lint
	@scripts/test.sh --then-stop

lint:
	@scripts/lint.sh

bench:
	@scripts/bench.sh $(ONLY)
