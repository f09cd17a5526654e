# Every target takes PG_CONFIG=/path/to/pg_config. The work is done in scripts/.
export PG_CONFIG DESTDIR

.PHONY: build demo up down env clean lint test soak bench install package

build:
	@scripts/build.sh

demo install package lint:
	@scripts/$@.sh

up down env clean:
	@scripts/sandbox.sh $@

test: lint
	@scripts/test.sh --then-stop

soak bench:
	@scripts/$@.sh $(ONLY)
