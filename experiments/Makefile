# The studies in docs/results.md and docs/mel.md. Run them from the project's root, through its Makefile.
# Sweeps skip what is finished, so any of these can be stopped and started again.

OFFBEAT := .venv/bin/offbeat
# Two sweeps on a thread each finish sooner than one after the other on two.
SWEEP := OMP_NUM_THREADS=1 $(OFFBEAT) sweep
REPORT := $(OFFBEAT) report
TABLE := .venv/bin/python experiments/table.py
TRAIN = if [ -d $(@D) ]; then $(OFFBEAT) resume $(@D); else $(OFFBEAT) train $(1) output=$(@D); fi
DATA ?= data
SUMS := experiments/sums
WORDS := runs/word-problems
FIGURES := runs/figures
FIGURE_A := --rows accuracy,reward,kl,clip_fraction --log kl --target accuracy=0.8

.PHONY: study study-quick a low-rate intervals auto red-weight signal
.PHONY: mel lessons entropy premise reverse

study: intervals a low-rate auto red-weight signal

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

low-rate: | runs/sums/model
	$(SWEEP) $(SUMS)/schedules.yaml optim.lr=3e-5 output=runs/sums/low-rate
	$(REPORT) runs/sums/low-rate -o $(FIGURES)/a-low-rate.html $(FIGURE_A)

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

PREMISE := runs/mel/premise
premise: $(PREMISE)/rollouts.jsonl
	.venv/bin/python experiments/mel/premise.py $< $(DATA)/geoquery/geography.sqlite $(PREMISE)

$(PREMISE)/rollouts.jsonl: | runs/granite/geoquery.jsonl
	$(OFFBEAT) sample sql $(GEOQUERY) data.train=runs/granite/geoquery-train.jsonl data.holdout=0 steps=16 -o $@

mel: lessons entropy runs/mel/kept/model
	$(REPORT) runs/mel/lessons runs/mel/entropy -o $(FIGURES)/e.html --rows reward --columns model --smooth 3
	.venv/bin/python experiments/mel/replays.py runs/mel/lessons/*_seed?
	.venv/bin/python experiments/mel/internalised.py runs/mel/kept

# The sweep's first run again, with its weights kept.
runs/mel/kept/model:
	rm -rf runs/mel/kept
	OMP_NUM_THREADS=1 $(OFFBEAT) train experiments/mel/base.yaml model=HuggingFaceTB/SmolLM2-135M-Instruct \
		mel.max_tokens=96 'data.eval={}' output=runs/mel/kept

lessons entropy:
	$(SWEEP) experiments/mel/$@.yaml

# Races to a score. Those that are about seconds need an idle machine.
RACES := runs/races
RACE := .venv/bin/python experiments/race.py
EACH_STEP := eval.every=1 log.kl_share=0 schedule.sync_interval=1
REUSE := --ways schedule.reuse=1 schedule.reuse=4
SLOW_TOOL := experiments/slow_tool/lookup.yaml
OVERLAPPED := 'schedule.max_staleness=1 schedule.reuse=2'
# No score reaches 2, so these runs take all of their steps.
TIMED := $(RACE) $(SLOW_TOOL) 2 $(RACES)/slow-tool-timed --seeds 0
.PHONY: reuse reuse-sql slow-tool race-trl

reuse:
	$(RACE) quickstart 0.8 $(RACES)/demo $(REUSE) --all $(EACH_STEP) eval.limit=100 steps=30
	$(RACE) lookup 0.8 $(RACES)/lookup $(REUSE) --all $(EACH_STEP) eval.limit=32

reuse-sql: | runs/granite/geoquery.jsonl
	$(RACE) sql 1 $(RACES)/sql $(REUSE) --all $(EACH_STEP) $(GEOQUERY) data.holdout=0 data.eval=$| eval.limit=100 steps=5

# Episodes go on during an evaluation, so the first race counts the steps, and the second times them.
slow-tool:
	$(RACE) $(SLOW_TOOL) 0.85 $(RACES)/slow-tool --ways schedule.max_staleness=0 $(OVERLAPPED)
	$(TIMED) --ways schedule.max_staleness=0 --all eval.every=0 eval.limit=1 steps=11
	$(TIMED) --ways $(OVERLAPPED) --all eval.every=0 eval.limit=1 steps=8

race-trl:
	$(RACE) quickstart 0.8 $(RACES)/ours --ways schedule.reuse=1 --all $(EACH_STEP) eval.limit=100 steps=30
	.venv/bin/python -m experiments.race_trl quickstart 0.8 $(RACES)/trl --ways num_iterations=1 \
		--all schedule.sync_interval=1 eval.limit=100 steps=30

# Teachers, logs and credit for each turn. Each `tune-` target tries rates on seed 99, and its twin has the best.
TAUGHT := runs/teachers
LESSONS := experiments/teachers
TUNING := 'seeds=[99]'
.PHONY: student-demo student-sql tune-student-demo tune-student-sql bigger-teacher tune-bigger-teacher
.PHONY: from-log doors

# A finished run of the recipe, with its weights, can take the place of either teacher.
TEACHER_demo ?= $(TAUGHT)/teacher-demo
TEACHER_sql ?= $(TAUGHT)/teacher-sql
STUDENT = $(SWEEP) $(LESSONS)/student_$(1).yaml teacher=$(TEACHER_$(1)) log.kl_share=0 checkpoint.every=0 \
	checkpoint.best=false output=$(TAUGHT)/$@

$(TAUGHT)/teacher-demo/model: RECIPE = quickstart
$(TAUGHT)/teacher-sql/model: RECIPE = sql $(GEOQUERY)
$(TAUGHT)/teacher-%/model:
	$(call TRAIN,$(RECIPE))

tune-student-demo: | $(TEACHER_demo)/model
	$(call STUDENT,demo) $(TUNING) 'grid.optim.lr=[1e-5,3e-5]'
	$(TABLE) $(TAUGHT)/$@ 1
student-demo: | $(TEACHER_demo)/model
	$(call STUDENT,demo) optim.lr=3e-5
	$(TABLE) $(TAUGHT)/$@ 1

tune-student-sql: | $(TEACHER_sql)/model
	$(call STUDENT,sql) $(GEOQUERY) $(TUNING) 'grid.steps=[16]' 'grid.optim.lr=[3e-6,1e-5]' keep_weights=false
	$(TABLE) $(TAUGHT)/$@ 1
student-sql: | $(TEACHER_sql)/model runs/granite/geoquery.jsonl
	$(call STUDENT,sql) $(GEOQUERY) optim.lr=3e-6 eval.limit=1
	for run in $(TEACHER_sql) $(TAUGHT)/$@/*_seed?; do $(OFFBEAT) eval $$run data.eval=runs/granite/geoquery.jsonl eval.limit=null; done

BIGGER ?= HuggingFaceTB/SmolLM2-360M-Instruct
WAYS ?= rl=1e-5 distill=1e-5 sft=3e-5
ASDIV := $(WORDS)/data/asdiv.jsonl
EQUAL_TIME = OMP_NUM_THREADS=1 .venv/bin/python -m experiments.teachers.equal_time $(LESSONS)/words.yaml $(BIGGER) \
	$(TAUGHT)/$(notdir $(BIGGER))

# The last file that the script writes.
$(WORDS)/data/mawps.jsonl:
	.venv/bin/python $(LESSONS)/words.py $(DATA) $(@D)

# Rates are chosen on other problems of ASDiv than those that are reported.
tune-bigger-teacher: | $(WORDS)/data/mawps.jsonl
	tail -n 150 $(ASDIV) > $(WORDS)/data/tuning.jsonl
	$(EQUAL_TIME) --test $(WORDS)/data/tuning.jsonl --seeds 99 \
		--ways rl=1e-5 rl=3e-5 distill=1e-5 distill=3e-5 sft=1e-5 sft=3e-5
bigger-teacher: | $(WORDS)/data/mawps.jsonl
	$(EQUAL_TIME) --test $(ASDIV) --seconds 150 --answers 96 --ways $(WAYS)
	$(OFFBEAT) eval $(LESSONS)/words.yaml data.eval=$(ASDIV)
	$(OFFBEAT) eval $(LESSONS)/words.yaml data.eval=$(ASDIV) model=$(BIGGER)

$(TAUGHT)/log.jsonl:
	.venv/bin/python $(LESSONS)/log.py $@

from-log: | $(TAUGHT)/log.jsonl
	$(SWEEP) $(LESSONS)/log.yaml data.rollouts=$| eval.limit=50 log.kl_share=0 checkpoint.best=false output=$(TAUGHT)/$@
	$(TABLE) $(TAUGHT)/$@ 0.8

$(TAUGHT)/doors/eval.jsonl:
	.venv/bin/python $(LESSONS)/doors.py $(@D)

doors: | $(TAUGHT)/doors/eval.jsonl
	$(SWEEP) $(LESSONS)/doors.yaml output=$(TAUGHT)/doors/runs
	$(REPORT) $(TAUGHT)/doors/runs -o $(FIGURES)/doors.html --rows accuracy,reward,turns
	$(TABLE) $(TAUGHT)/doors/runs 0.8

# Granite 4.0 350M, untrained and on the recipes of docs/sandbox.md.
GRANITE := runs/granite
UNTRAINED := ibm-granite/granite-4.0-350m
GEOQUERY := data.train=$(DATA)/geoquery/train.jsonl reward.database=$(DATA)/geoquery/geography.sqlite
ANALYSED := mel.analyst=HuggingFaceTB/SmolLM3-3B mel.prompts=experiments/mel/sql_prompts.yaml mel.max_tokens=110 \
	mel.control=true data.chat_template_kwargs.enable_thinking=false
SCORE_EACH = for run in $(^D); do $(OFFBEAT) eval $$run data.eval=$|; done
.PHONY: granite-card granite-sql granite-mel granite-calls granite-code

$(GRANITE)/geoquery.jsonl:
	.venv/bin/python experiments/granite/prepare.py $(DATA) $(GRANITE)

granite-card: | $(GRANITE)/geoquery.jsonl
	$(OFFBEAT) eval $(UNTRAINED) data.eval=$(GRANITE)/gsm8k.jsonl eval.limit=200 eval.max_tokens=200
	$(OFFBEAT) eval $(UNTRAINED) data.eval=$(DATA)/mbpp/test.jsonl reward=code eval.limit=200 eval.max_tokens=160 \
		'data.template=Output only Python code, with no comments, docstring or tests.\n{text}' \
		'rollout.stop=["\n```\n"]'

$(GRANITE)/sql-%/model:
	$(call TRAIN,sql $(GEOQUERY) seed=$*)
# Smaller passes and caches, and no checkpoints, leave room for the analyst in 24 GiB.
$(GRANITE)/mel-%/model:
	$(call TRAIN,sql $(GEOQUERY) seed=$* $(ANALYSED) optim.micro_batch_tokens=1024 rollout.cache_gib=0.75 checkpoint.every=0)
$(GRANITE)/calls-%/model:
	$(call TRAIN,calls data.train=$(DATA)/bfcl/BFCL_v4_parallel.json seed=$*)
$(GRANITE)/code-%/model:
	$(call TRAIN,code data.train=$(DATA)/mbpp/train.jsonl seed=$*)

granite-sql: $(GRANITE)/sql-0/model $(GRANITE)/sql-1/model | $(GRANITE)/geoquery.jsonl
	$(OFFBEAT) eval $(<D) model=$(UNTRAINED) data.eval=$|
	$(SCORE_EACH)
	.venv/bin/python experiments/granite/partial_groups.py $(^D)

granite-mel: $(GRANITE)/mel-0/model | $(GRANITE)/geoquery.jsonl
	$(SCORE_EACH)
	.venv/bin/python experiments/mel/replays.py $(^D)

granite-calls: $(GRANITE)/calls-0/model $(GRANITE)/calls-1/model

granite-code: $(GRANITE)/code-0/model
	$(OFFBEAT) eval $(<D) data.eval=$(DATA)/mbpp/test.jsonl eval.limit=200

# The batch is smaller than the recipe's, so that six hours allow each run three syncs.
STALE := $(SWEEP) experiments/granite/stale.yaml $(GEOQUERY) schedule.sync_interval=20 rollout.prompts=12 dtype=float32 \
	eval.every=20 log.kl_share=0.04 checkpoint.every=0 checkpoint.best=false
.PHONY: tune-stale stale

tune-stale:
	$(STALE) $(TUNING) steps=40 'grid.algorithm=[grpo]' 'grid.optim.lr=[3e-7,1e-6,3e-6]' output=$(GRANITE)/$@
	$(TABLE) $(GRANITE)/$@ 1
stale: | $(GRANITE)/geoquery.jsonl
	$(STALE) steps=60 optim.lr=3e-7 data.holdout=0 data.eval=$| output=$(GRANITE)/$@
	$(REPORT) $(GRANITE)/$@ -o $(FIGURES)/stale.html --rows accuracy,reward,kl,entropy,response_length --smooth 9
	$(REPORT) $(GRANITE)/$@ -o $(FIGURES)/headline.html --rows accuracy,reward --smooth 9

# The guide's Python, as it is written.
GUIDE := runs/guide
.PHONY: guide larger larger-sql larger-code larger-calls larger-banking
$(GUIDE)/sorter:
	rm -rf $(GUIDE) && mkdir -p $(GUIDE) && ln -s $(abspath $(DATA))/banking77 $(GUIDE)
	sed -n '/^```python/,/^```/p' docs/guide.md | grep -v '^```' > $(GUIDE)/guide.py
	cd $(GUIDE) && $(CURDIR)/.venv/bin/python guide.py && $(CURDIR)/$(OFFBEAT) export runs/sorter sorter --step best

LISTED := reward=exact data.eval=$(GRANITE)/banking77-listed.jsonl eval.max_tokens=20
guide: $(GUIDE)/sorter | $(GRANITE)/geoquery.jsonl
	$(OFFBEAT) eval HuggingFaceTB/SmolLM2-135M-Instruct $(LISTED)
	$(OFFBEAT) eval $(GUIDE)/runs/warm data.eval=$(GRANITE)/banking77.jsonl
	$(OFFBEAT) eval $(GUIDE)/runs/sorter model=$< data.eval=$(GRANITE)/banking77.jsonl

# An untrained model of five times the size, asked as the recipes ask.
LARGER := HuggingFaceTB/SmolLM2-1.7B-Instruct
larger: larger-sql larger-code larger-calls larger-banking
larger-sql: | $(GRANITE)/geoquery.jsonl
	$(OFFBEAT) eval sql model=$(LARGER) $(GEOQUERY) data.eval=$|
larger-code:
	$(OFFBEAT) eval code model=$(LARGER) data.eval=$(DATA)/mbpp/test.jsonl eval.limit=200
larger-calls:
	$(OFFBEAT) eval calls model=$(LARGER) data.train=$(DATA)/bfcl/BFCL_v4_parallel.json
larger-banking: | $(GRANITE)/geoquery.jsonl
	$(OFFBEAT) eval $(LARGER) $(LISTED)
