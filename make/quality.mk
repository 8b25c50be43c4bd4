.PHONY: quality quality-rules bad-voters examples finetune

STUDY := PYTHONPATH=examples horosignrun

# Both resume from build/quality.jsonl; delete that to start afresh. The rates are found on 4 ranks.
quality: build tools
	for ranks in 4 2 8 16; do $(STUDY) -np $$ranks python benchmarks/quality.py recipes || exit; done
	python benchmarks/quality_report.py recipes

quality-rules: build tools
	for ranks in 4 2 8; do $(STUDY) -np $$ranks python benchmarks/quality.py rules || exit; done
	python benchmarks/quality_report.py rules

bad-voters: build tools
	$(STUDY) -np 7 python benchmarks/bad_voters.py
	python benchmarks/quality_report.py bad-voters

# Each example at full length, but for the one that downloads a model.
examples: demo
	horosignrun -np 4 python examples/fashion_mnist.py
	horosignrun -np 2 python examples/custom_rule.py
	horosignrun -np 2 python examples/gan.py
	torchrun --nproc-per-node 2 examples/sharded.py
	horosignrun -np 7 python examples/byzantine.py --faults invert invert invert

finetune: build tools
	horosignrun -np 2 python examples/finetune.py --optimizer signadamw $(ARGS)
	horosignrun -np 2 python examples/finetune.py --optimizer adamw $(ARGS)
	horosignrun -np 2 python examples/finetune.py --optimizer adamw --local 8 $(ARGS)
