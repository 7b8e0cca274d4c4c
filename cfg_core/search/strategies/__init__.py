"""The search strategies, one in each module. `study/strategy_loop.py` defines their order."""
