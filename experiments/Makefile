# The studies in docs/results.md and docs/mel.md. Run them from the project's root, through its Makefile.
# Sweeps skip what is finished, so any of these can be stopped and started again.

OFFBEAT := .venv/bin/offbeat
# Two sweeps on a thread each finish sooner than one after the other on two.
SWEEP := OMP_NUM_THREADS=1 $(OFFBEAT) sweep
REPORT := $(OFFBEAT) report
TABLE := .venv/bin/python experiments/table.py
DATA ?= data
SUMS := experiments/sums
WORDS := runs/word-problems
FIGURES := runs/figures
FIGURE_A := --rows accuracy,reward,kl,clip_fraction --log kl --target accuracy=0.8

.PHONY: study study-quick a low-rate b c-and-d intervals auto red-weight signal
.PHONY: mel lessons entropy premise word-problems reverse

study: intervals a low-rate b c-and-d auto red-weight signal

runs/sums/model:
	.venv/bin/python $(SUMS)/prepare.py runs/sums

study-quick: quick-interval quick-offset quick-offline
	$(REPORT) $(^:quick-%=runs/sums/quick/%) -o $(FIGURES)/a-quick.html $(FIGURE_A)

quick-interval: SCHEDULE := sync_interval: 20
quick-offset: SCHEDULE := sync_interval: 1, sync_offset: 10
quick-offline: SCHEDULE := sync_interval: 1, offline: true
quick-%: | runs/sums/model
	$(SWEEP) $(SUMS)/schedules.yaml 'grid.schedule=[{$(SCHEDULE)}]' 'seeds=[0]' output=runs/sums/quick/$*

a: | runs/sums/model
	$(SWEEP) $(SUMS)/schedules.yaml
	$(REPORT) runs/sums/schedules -o $(FIGURES)/a.html $(FIGURE_A)
	$(REPORT) runs/sums/schedules -o $(FIGURES)/headline.html --rows accuracy

low-rate: | runs/sums/model
	$(SWEEP) $(SUMS)/schedules.yaml optim.lr=3e-5 output=runs/sums/low-rate
	$(REPORT) runs/sums/low-rate -o $(FIGURES)/a-low-rate.html $(FIGURE_A)

b: | runs/sums/model
	$(SWEEP) $(SUMS)/long.yaml steps=1500 eval.every=50 'seeds=[0]' output=runs/sums/longest
	$(REPORT) runs/sums/longest -o $(FIGURES)/b.html --rows reward,kl --log kl --smooth 50

c-and-d: | runs/sums/model
	$(SWEEP) $(SUMS)/long.yaml steps=400 eval.every=20
	$(REPORT) runs/sums/long -o $(FIGURES)/c.html --rows reward,kl,entropy,response_length
	$(REPORT) runs/sums/long -o $(FIGURES)/d.html --rows accuracy

intervals: | runs/sums/model
	$(SWEEP) $(SUMS)/intervals.yaml log.kl_share=0
	$(REPORT) runs/sums/intervals -o $(FIGURES)/intervals.html --rows accuracy --target accuracy=0.8

auto: | runs/sums/model
	$(SWEEP) $(SUMS)/auto.yaml
	$(TABLE) runs/sums/auto 0.8

RED := $(SWEEP) $(SUMS)/red_weight.yaml steps=400 eval.every=40 log.kl_share=0
red-weight: | runs/sums/model
	$(RED)
	$(RED) 'grid.algorithm=[red-weight,rec-oneside-nois]' 'grid.optim.lr=[1e-5,3.3e-5]' output=runs/sums/red-weight/rates
	$(RED) 'grid.algorithm=[red-weight]' schedule.sync_interval=1 output=runs/sums/red-weight/on-policy
	for part in changes rates on-policy; do $(TABLE) runs/sums/red-weight/$$part 0.8; done

signal: | runs/sums/model
	.venv/bin/python $(SUMS)/small_sets.py runs/sums
	$(SWEEP) $(SUMS)/signal.yaml optim.lr=3e-5 schedule.sync_interval=4 eval.every=5 log.kl_share=0
	$(TABLE) runs/sums/signal 0.75

reverse:
	$(SWEEP) experiments/reverse/methods.yaml
	$(SWEEP) experiments/reverse/auto.yaml
	$(REPORT) runs/reverse/methods -o $(FIGURES)/reverse.html --rows accuracy,reward,clip_fraction
	for part in methods auto; do $(TABLE) runs/reverse/$$part 0.8; done

premise:
	.venv/bin/python experiments/mel/premise.py $(DATA) runs/mel/premise.jsonl

mel: lessons entropy runs/mel/kept/model
	$(REPORT) runs/mel/lessons runs/mel/entropy -o $(FIGURES)/e.html --rows reward --columns model --smooth 3
	.venv/bin/python experiments/mel/replays.py runs/mel/lessons
	.venv/bin/python experiments/mel/internalised.py runs/mel/kept

# The sweep's first run again, with its weights kept.
runs/mel/kept/model:
	rm -rf runs/mel/kept
	OMP_NUM_THREADS=1 $(OFFBEAT) train experiments/mel/base.yaml model=HuggingFaceTB/SmolLM2-135M-Instruct \
		mel.max_tokens=96 'data.eval={}' output=runs/mel/kept

word-problems: words-grpo words-rec-oneside-nois words-opmd
	$(REPORT) $(^:words-%=$(WORDS)/%) -o $(FIGURES)/word-problems.html \
		--rows eval/svamp/accuracy,eval/asdiv/accuracy,reward,kl,entropy,response_length --smooth 41
	$(REPORT) $(^:words-%=$(WORDS)/%) -o $(FIGURES)/d-real.html --rows eval/math500/accuracy

words-%: | $(WORDS)/data/math500.jsonl
	$(SWEEP) experiments/word_problems/sweep.yaml 'grid.algorithm=[$*]' output=$(WORDS)/$*

# The last file that the script writes.
$(WORDS)/data/math500.jsonl:
	.venv/bin/python experiments/word_problems/prepare.py $(DATA) $(@D)

lessons entropy:
	$(SWEEP) experiments/mel/$@.yaml

# Granite 4.0 350M, untrained and on the recipes of docs/sandbox.md.
GRANITE := runs/granite
UNTRAINED := ibm-granite/granite-4.0-350m
GEOQUERY := data.train=$(DATA)/geoquery/train.jsonl reward.database=$(DATA)/geoquery/geography.sqlite
.PHONY: granite-card granite-sql

$(GRANITE)/geoquery.jsonl:
	.venv/bin/python experiments/granite/prepare.py $(DATA) $(GRANITE)

granite-card: | $(GRANITE)/geoquery.jsonl
	$(OFFBEAT) eval $(UNTRAINED) data.eval=$(GRANITE)/gsm8k.jsonl eval.limit=200 eval.max_tokens=200
	$(OFFBEAT) eval $(UNTRAINED) data.eval=$(DATA)/mbpp/test.jsonl reward=code eval.limit=200 eval.max_tokens=160 \
		'data.template=Output only Python code, with no comments, docstring or tests.\n{text}' \
		'rollout.stop=["\n```\n"]'

$(GRANITE)/sql-%/model:
	if [ -d $(@D) ]; then $(OFFBEAT) resume $(@D); else $(OFFBEAT) train sql $(GEOQUERY) seed=$* output=$(@D); fi

granite-sql: $(GRANITE)/sql-0/model $(GRANITE)/sql-1/model | $(GRANITE)/geoquery.jsonl
	$(OFFBEAT) eval $(<D) model=$(UNTRAINED) data.eval=$|
	for run in $(^D); do $(OFFBEAT) eval $$run data.eval=$|; done
