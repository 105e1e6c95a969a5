# Every target finds PostgreSQL, or installs it; PG_BIN=<folder holding initdb> picks one.
WITH_POSTGRES = PG_BIN="$$(scripts/postgres-bin)" && export PG_BIN &&

.PHONY: help demo test bench integration scenes

help:
	@echo 'make demo          send one herd to PostgreSQL directly, then through pgsluice'
	@echo 'make test          run the tests'
	@echo 'make integration   run real drivers through pgsluice'
	@echo 'make bench         run the benchmark'
	@echo 'make scenes        play herds and failures on Docker Compose'
	@echo 'ARGS="..." passes options on.'

demo:
	@$(WITH_POSTGRES) exec scripts/demo $(ARGS)

test:
	@$(WITH_POSTGRES) cargo test $(ARGS)

bench:
	@$(WITH_POSTGRES) cargo bench --bench pooler -- $(ARGS)

integration:
	@$(WITH_POSTGRES) integration/run $(ARGS)

scenes:
	@scenes/run $(or $(ARGS),all)
