#!/bin/sh
# For `git bisect run`: gates the commit that is checked out against a good build, as two arms of one run.
#
#     git bisect run /path/to/bisect.sh BUILD OLD NEW
#
# BUILD builds the checkout. OLD starts a good build that is kept outside it, and NEW starts what BUILD made; both hold
# {port}. INIT_FLAGS and GATE_FLAGS are passed to `ec init` and `ec gate`.
GOOD=0 BAD=1 SKIP=125 ABORT=128

if [ $# -ne 3 ]; then
    echo "Usage: git bisect run $0 BUILD OLD NEW" >&2
    exit $ABORT
fi

# A commit that does not build says nothing of the regression.
sh -c "$1" || exit $SKIP

work=$(mktemp -d) || exit $ABORT
echo "The run of $(git rev-parse --short HEAD) is in $work." >&2
ec init "$work/study" --arm "old=command:$2" --arm "new=command:$3" $INIT_FLAGS || exit $ABORT

ec run --protocol "$work/study" --run "$work/run"
case $? in
    0 | 1) ;;         # 1: some requests failed, which is for the gate to judge
    3) exit $SKIP ;;  # an engine would not start
    *) exit $ABORT ;; # a wrong flag, or an interruption
esac

ec gate --run "$work/run" $GATE_FLAGS
case $? in
    0) exit $GOOD ;;
    1) exit $BAD ;;
    4) exit $SKIP ;; # inconclusive
    *) exit $ABORT ;;
esac
