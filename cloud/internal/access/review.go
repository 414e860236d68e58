package access

import (
	"context"
	"slices"

	authenticationv1 "k8s.io/api/authentication/v1"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/internal/satoken"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

// authenticated is a credential that the apiserver takes.
type authenticated struct {
	claims claims
	status *authenticationv1.TokenReviewStatus
	// tracked says that the token ends only with objects which the cloud can see.
	tracked bool
}

// Review answers a node's question with a Verdict.
func (r *Reviewer) Review(s *exchange.Stream, review *protocol.Review) error {
	if err := r.pace.wait(s.Context(), s.Node, review.Stranger); err != nil {
		return err
	}
	who, err := r.authenticate(s, review)
	if err != nil {
		return err
	}
	verdict := &protocol.Verdict{}
	if who != nil {
		verdict.User, verdict.Identity = who.claims.Caller.User.Name, who.claims.Caller.identity()
		verdict.Audiences, verdict.Tracked = who.status.Audiences, who.tracked
		switch {
		case review.Verb != "":
			err = r.authorize(s, who, review, verdict)
		case review.Follow && !review.AsNode:
			verdict.Followed, err = r.follow(s, who, review.Token)
		}
	}
	if err == nil {
		s.Send(verdict)
	}
	return err
}

// authenticate returns nil for a token that the apiserver does not take, or that belongs on another node.
func (r *Reviewer) authenticate(s *exchange.Stream, review *protocol.Review) (*authenticated, error) {
	if review.AsNode {
		status := &authenticationv1.TokenReviewStatus{User: NodeUser(s.Node)}
		return &authenticated{claims: claims{Caller: caller{User: userOf(status.User)}}, status: status}, nil
	}
	if review.Token == "" || ForeignToken(s.Node, review.Token) {
		return nil, nil
	}
	ask := r.tokens.review
	if review.Follow {
		ask = r.followed.review
	}
	status, err := ask(s.Context(), review.Token)
	if err != nil || !status.Authenticated {
		return nil, err
	}
	told := satoken.Read(review.Token)
	who := &authenticated{claims: claimsOf(status.User, told), status: status}
	// The apiserver takes a token for a few seconds after its pod has gone.
	bound := bindingsOf(s.Node, who.claims.Caller)
	if err = r.bindings.check(s.Context(), bound); protocol.CallerGone.Is(err) {
		klog.InfoS("Refused a token", "node", s.Node, "user", status.User.Username, "reason", err.Error())
		return nil, nil
	}
	// A token without an expiry is from a Secret, whose successor the cloud cannot tell from it.
	who.tracked = len(bound) > 0 && told.Expires != 0 && !slices.ContainsFunc(bound, r.bindings.unseen)
	return who, err
}

// follow has the stream refused when its token ends. It says whether it will be.
func (r *Reviewer) follow(s *exchange.Stream, who *authenticated, token string) (bool, error) {
	if who.tracked {
		return true, r.bindings.bind(s, bindingsOf(s.Node, who.claims.Caller))
	}
	return r.followed.follow(s, token, who.status), nil
}

func (r *Reviewer) authorize(s *exchange.Stream, who *authenticated, review *protocol.Review, verdict *protocol.Verdict) error {
	asked, err := selector.Parse(review.Scope)
	if err != nil || !slices.Contains(readVerbs, review.Verb) || review.Verb == "get" && !unfiltered(asked) {
		return protocol.Unsupported.Because("the cloud does not review this request")
	}
	c, epoch := who.claims, r.decisions.epoch.Load()
	found, personal, err := r.findForCaller(s.Context(), who.status.User, review.Verb, asked)
	if err != nil {
		return err
	}
	if personal {
		verdict.Personal = true
		c.Caller.User = podUserOf(who.status.User)
	}
	if found.scope == nil {
		verdict.Reason = found.reason
		klog.V(1).InfoS("Denied a read", "node", s.Node, "user", verdict.User, "verb", review.Verb, "scope", asked.String(), "reason", verdict.Reason)
		return nil
	}
	may := permissions{}.after(found.answers, found.scope)
	c.Scope, c.FromRBAC = found.scope.Scope(), may.verbsFrom(byRBAC)
	if review.AsNode && (standing(s.Node, found.scope) || mayFollowPods(found.scope)) && !may.from(byRBAC) {
		c.Standing = may.verbs()
	}
	verdict.Verbs, verdict.Scope, verdict.Grant = may.verbs(), c.Scope, r.sign(s.Node, c)
	r.rights.update(keyOf(c.Caller.User, found.scope), found.answers, epoch)
	return nil
}

// findForCaller shares the answer among a service account's pods, unless one question shows that this pod is treated otherwise.
func (r *Reviewer) findForCaller(ctx context.Context, info authenticationv1.UserInfo, verb string, asked *selector.Selector) (found finding, personal bool, err error) {
	shared, pod := userOf(info), podUserOf(info)
	if len(shared.Extra) == len(pod.Extra) {
		found, err = r.decisions.find(ctx, shared, verb, asked)
		return found, false, err
	}
	if !r.eachPod {
		if found, err = r.decisions.find(ctx, shared, verb, asked); err != nil {
			return found, false, err
		}
		keyVerb, keyScope := verb, asked
		if found.scope != nil && found.scope.Scope() != asked.Scope() {
			keyVerb, keyScope = "list", found.scope
		}
		if own := r.decisions.decide(ctx, pod, keyVerb, keyScope); own.err == nil && own.allowed == (found.scope != nil) {
			return found, false, nil
		}
	}
	found, err = r.decisions.find(ctx, pod, verb, asked)
	return found, true, err
}
