#!/bin/bash
# Clears the dead mdsfs mounts of the user whose job has ended, and spares live ones.
# Name it as Epilog= in slurm.conf, or call it from the epilog that you have.
# It always exits 0, since Slurm drains a node whose epilog fails.
export PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin LC_ALL=C
[[ ${SLURM_JOB_UID:-} ]] || exit 0

findmnt --raw --noheadings --types fuse.mdsfs --options "user_id=$SLURM_JOB_UID" \
    --output TARGET,FS-OPTIONS |
    while read -r escaped options; do
        printf -v point %b "$escaped"
        [[ $options =~ group_id=([0-9]+) ]]
        # FUSE answers only the owner, with the very group that mounted. And as the owner, this
        # script cannot be led by a symbolic link to unmount something of somebody else's.
        as_owner=(setpriv --reuid "$SLURM_JOB_UID" --regid "${BASH_REMATCH[1]}" --init-groups)
        answer=$(timeout --signal KILL 5 "${as_owner[@]}" stat --file-system "$point" 2>&1)
        if [[ $answer == *": Transport endpoint is not connected" ]]; then
            "${as_owner[@]}" fusermount3 -u -z "$point"
        fi
    done
exit 0
