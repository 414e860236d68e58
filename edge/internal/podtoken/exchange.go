package podtoken

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"path"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"golang.org/x/sync/singleflight"
	authenticationv1 "k8s.io/api/authentication/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"

	"github.com/metarelay/metarelay/internal/satoken"
)

const (
	// exchangedSeconds is what the kubelet asks for.
	exchangedSeconds = 3607
	maxExchanged     = 1024
	exchangeTimeout  = time.Minute
	// refusalFor keeps a pod's retries off the link.
	refusalFor = 5 * time.Second
)

// exchanged is the apiserver's answer. The token is empty for a refusal.
type exchanged struct {
	token   string
	renewAt time.Time
}

// exchanges gets the apiserver's tokens in place of the node's. They are kept in memory alone.
type exchanges struct {
	post    func(ctx context.Context, uri string, body []byte) ([]byte, error)
	answers *lru.Cache[string, exchanged]
	asking  singleflight.Group
}

func newExchanges(post func(context.Context, string, []byte) ([]byte, error)) *exchanges {
	answers, _ := lru.New[string, exchanged](maxExchanged) // the size is valid
	return &exchanges{post: post, answers: answers}
}

func (e *exchanges) tokenFor(ctx context.Context, claims *satoken.Claims) (string, error) {
	key := fmt.Sprintf("%s %q", claims.Pod().UID, claims.Audiences)
	if answer, found := e.answers.Get(key); found && time.Now().Before(answer.renewAt) {
		return answer.token, nil
	}
	results := e.asking.DoChan(key, func() (any, error) {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), exchangeTimeout)
		defer cancel()
		answer, err := e.ask(ctx, claims)
		if err == nil {
			e.answers.Add(key, answer)
		}
		return answer.token, err
	})
	select {
	case result := <-results:
		token, _ := result.Val.(string)
		return token, result.Err
	case <-ctx.Done():
		return "", ctx.Err()
	}
}

func (e *exchanges) ask(ctx context.Context, claims *satoken.Claims) (exchanged, error) {
	pod := claims.Pod()
	body, err := json.Marshal(authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{
		Audiences: claims.Audiences, ExpirationSeconds: new(int64(exchangedSeconds)),
		BoundObjectRef: &authenticationv1.BoundObjectReference{Kind: "Pod", APIVersion: "v1", Name: pod.Name, UID: types.UID(pod.UID)},
	}})
	if err != nil {
		return exchanged{}, err
	}
	text, err := e.post(ctx, path.Join("/api/v1/namespaces", claims.Namespace, "serviceaccounts", claims.Bound[0].Name, "token"), body)
	if apierrors.IsForbidden(err) || apierrors.IsNotFound(err) || apierrors.IsConflict(err) {
		return exchanged{renewAt: time.Now().Add(refusalFor)}, nil
	}
	if err != nil {
		return exchanged{}, err
	}
	var answer authenticationv1.TokenRequest
	if json.Unmarshal(text, &answer) != nil || answer.Status.Token == "" {
		return exchanged{}, errors.New("the apiserver's answer has no token")
	}
	return exchanged{answer.Status.Token, time.Now().Add(lifetimeOf(answer.Spec) / 2)}, nil
}
