# Needs Python, and Java 17 or 21 beside any later one. Everything else is installed into this folder.
UV := .tools/bin/uv
BIN := .venv/bin
YARN_JARS := org.apache.hadoop:hadoop-client-minicluster:3.4.2 javax.xml.bind:jaxb-api:2.3.1 \
	com.sun.activation:javax.activation:1.2.0 $(patsubst %,org.bouncycastle:%-jdk18on:1.78.1,bcprov bcpkix bcutil)

.PHONY: demo airflow check test test-all lint install classes pin spark35 test-spark35 test-yarn

demo: install
	@$(BIN)/spatial-skew demo

# Airflow on this machine only, with the example DAGs on the demo's tables.
airflow: install
	@$(BIN)/spatial-skew airflow

# All the tests take longer than a run of the checks may, so `test` leaves some of the slow ones to `test-all`.
test: CHOSEN := --core
test test-all: classes
	$(BIN)/python -m compileall -q airflow_spatial_skew
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder --durations 25 $(CHOSEN)

check: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile --quick

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/.installed

# Every test of joins and queries on Spark 3.5.
test-spark35: spark35
	.tools/spark35/bin/pytest $(addprefix tests/test_,cases.py frames.py output.py queries.py sources.py) \
		$(addprefix tests/test_join_,options.py properties.py tables.py)

# `make test` also runs a few joins on Spark 3.5 once this has fetched it, with the Python that its clusters have.
spark35: $(UV)
	$(UV) venv --quiet --allow-existing --python 3.11 .tools/spark35
	grep -v '^pyspark' requirements.txt | $(UV) pip install --quiet --no-deps --python .tools/spark35 \
		--requirement - --editable . 'pyspark==3.5.*'

# The manual's recipe on a single-node YARN. It needs Maven.
test-yarn: install .tools/yarn
	$(BIN)/pytest tests/yarn.py

.tools/yarn:
	for jar in $(YARN_JARS); do mvn --quiet dependency:copy -Dartifact=$$jar -DoutputDirectory=$@.part || exit; done
	mv $@.part $@

pin: $(UV)
	$(UV) export --quiet --no-hashes --no-header --no-annotate --no-emit-project --output-file requirements.txt

# Each of the tests' many JVMs then starts seconds sooner.
classes: install
	$(BIN)/python -m airflow_spatial_skew.cli.rehearsal sedona

.venv/.installed: pyproject.toml requirements.txt | $(UV)
	$(UV) venv --quiet --allow-existing .venv
	$(UV) pip install --quiet --compile-bytecode --python $(BIN)/python --requirement requirements.txt --editable .
	touch $@

$(UV):
	python3 -m venv .tools
	.tools/bin/pip install --quiet uv
